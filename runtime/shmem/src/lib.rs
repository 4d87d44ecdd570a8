//! OpenSHMEM's C interface to uvm's teams.
