//! The C library's functions that are replaced: [`dlsym`], through which programs find the driver,
//! and the reads and writes of [`files`].

mod dlsym;
mod files;
