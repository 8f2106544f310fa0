//! The reference model: checkpoints, families, scoring and its server.
