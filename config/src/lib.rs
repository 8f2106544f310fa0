//! Plumbline's configuration file: schema and validation.
