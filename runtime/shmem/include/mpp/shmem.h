/* Where older programs look for shmem.h. */
#include "../shmem.h"
