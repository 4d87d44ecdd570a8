//! Naming things for the tracer.
