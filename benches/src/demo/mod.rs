//! Workloads that check their own answers.
