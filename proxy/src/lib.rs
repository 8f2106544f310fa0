//! The proxy: guard, failover, dialects, shadow sampling, metrics and admin.
