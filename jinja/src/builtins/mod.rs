//! The filters, tests and functions that every template has. They call each other, as `select`
//! does a test and `is filter` looks up a filter.

pub mod filters;
pub mod functions;
pub mod predicates;
pub mod stateful;
