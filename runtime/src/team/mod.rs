//! Teams of PEs.
