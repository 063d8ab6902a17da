#pragma once

#include "instep/pjrt/page_pool.h"
#include "instep/pjrt/plugin.h"

namespace instep::pjrt {

// The CPU plugin allocates a program's temporaries afresh for each run, and PJRT has no allocator
// hook. This points the plugin's own imports of posix_memalign, aligned_alloc and free at
// `plugin_heap()`. Tuning malloc instead would change the whole process, and glibc unmaps any block
// above 64 MiB that a worker thread frees, whatever its settings.
void redirect_heap(const Plugin& plugin);

PagePool& plugin_heap();

}  // namespace instep::pjrt
