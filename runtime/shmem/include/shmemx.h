/* OpenSHMEM keeps this header for a library's extensions. uvm's are in shmem.h. */
#include "shmem.h"
