//! A mixed workload that looks for lost writes.
