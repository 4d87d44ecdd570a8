// rocSHMEM's team routines, in the header and the namespace where its programs look for them.
#ifndef UVM_ROCSHMEM_HPP
#define UVM_ROCSHMEM_HPP

#include "../shmem.h"

// Spelled so that `rocshmem::` can be written before each.
#undef ROCSHMEM_SUCCESS
#undef ROCSHMEM_TEAM_INVALID
#undef ROCSHMEM_TEAM_WORLD
#undef ROCSHMEM_TEAM_SHARED
#undef ROCSHMEM_TEAM_DEFAULT_CONFIGS
#undef ROCSHMEM_TEAM_NUM_CONTEXTS
#define ROCSHMEM_TEAM_INVALID rocshmem_team_t(SHMEM_TEAM_INVALID)
#define ROCSHMEM_TEAM_WORLD rocshmem_team_t(SHMEM_TEAM_WORLD)
#define ROCSHMEM_TEAM_SHARED rocshmem_team_t(SHMEM_TEAM_SHARED)

namespace rocshmem {

enum { ROCSHMEM_SUCCESS };
enum { ROCSHMEM_TEAM_DEFAULT_CONFIGS, ROCSHMEM_TEAM_NUM_CONTEXTS };

using ::rocshmem_team_config_t;
using ::rocshmem_team_t;

using ::rocshmem_barrier_all;
using ::rocshmem_finalize;
using ::rocshmem_free;
using ::rocshmem_global_exit;
using ::rocshmem_init;
using ::rocshmem_malloc;
using ::rocshmem_my_pe;
using ::rocshmem_n_pes;
using ::rocshmem_quiet;
using ::rocshmem_sync_all;

using ::rocshmem_team_destroy;
using ::rocshmem_team_my_pe;
using ::rocshmem_team_n_pes;
using ::rocshmem_team_split_2d;
using ::rocshmem_team_split_strided;
using ::rocshmem_team_sync;
using ::rocshmem_team_translate_pe;

}  // namespace rocshmem

#endif
