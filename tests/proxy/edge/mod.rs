//! TLS, HTTP/2, limits and shutdown.
