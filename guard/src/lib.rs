//! Streaming loop detectors: text in, decisions out.
