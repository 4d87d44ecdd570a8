/* Arithmetic on long double, which Rust does not have. NaNs are passed over, as for other floats. */

_Static_assert(sizeof(long double) == 16, "fold.rs gives a long double 16 bytes");

void uvm_long_double_sum(long double *into, const long double *from) { *into += *from; }

void uvm_long_double_product(long double *into, const long double *from) { *into *= *from; }

void uvm_long_double_min(long double *into, const long double *from) {
    if (*from < *into || *into != *into) *into = *from;
}

void uvm_long_double_max(long double *into, const long double *from) {
    if (*from > *into || *into != *into) *into = *from;
}
