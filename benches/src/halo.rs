//! A stencil split across PEs.
