#include "instep/pjrt/plugin_heap.h"

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <dlfcn.h>
#include <link.h>
#include <span>
#include <string_view>
#include <sys/mman.h>
#include <vector>

namespace instep::pjrt {
namespace {

bool is_pooled(size_t alignment, size_t bytes) {
  return bytes >= PagePool::kSmallestBlock && alignment <= PagePool::kPageSize && !forked();
}

int pooled_posix_memalign(void** address, size_t alignment, size_t bytes) {
  if (!is_pooled(alignment, bytes)) return posix_memalign(address, alignment, bytes);
  *address = plugin_heap().allocate(bytes);
  return *address ? 0 : ENOMEM;
}

void* pooled_aligned_alloc(size_t alignment, size_t bytes) {
  return is_pooled(alignment, bytes) ? plugin_heap().allocate(bytes)
                                     : std::aligned_alloc(alignment, bytes);
}

void pooled_free(void* address) {
  // Few of malloc's blocks start a page, so few take the pool's lock.
  const bool starts_page =
      address && reinterpret_cast<uintptr_t>(address) % PagePool::kPageSize == 0;
  if (starts_page && (forked() || plugin_heap().release(address))) return;
  std::free(address);  // NOLINT(cppcoreguidelines-no-malloc)
}

// The entries of a loaded library's global offset table that hold the address of `symbol`.
std::vector<void**> imports(const link_map& library, std::string_view symbol) {
  const auto entry = [&](ElfW(Sxword) tag) -> uintptr_t {
    for (const ElfW(Dyn)* dynamic = library.l_ld; dynamic->d_tag != DT_NULL; ++dynamic) {
      if (dynamic->d_tag == tag) return dynamic->d_un.d_val;
    }
    return 0;
  };
  // NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entry(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(entry(DT_STRTAB));
  std::vector<void**> slots;
  for (const auto& [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const std::span relocations(reinterpret_cast<const ElfW(Rela)*>(entry(table)),
                                entry(size) / sizeof(ElfW(Rela)));
    for (const auto& relocation : relocations) {
      const size_t index = ELF64_R_SYM(relocation.r_info);
      if (index != 0 && names + symbols[index].st_name == symbol) {
        slots.push_back(reinterpret_cast<void**>(library.l_addr + relocation.r_offset));
      }
    }
  }
  // NOLINTEND(performance-no-int-to-ptr)
  return slots;
}

std::atomic<bool> is_redirected = false;

bool redirect(const link_map& library, std::string_view symbol, void* replacement) {
  for (void** slot : imports(library, symbol)) {
    char* page =
        reinterpret_cast<char*>(slot) - reinterpret_cast<uintptr_t>(slot) % PagePool::kPageSize;
    if (mprotect(page, PagePool::kPageSize, PROT_READ | PROT_WRITE) != 0) return false;
    *slot = replacement;
  }
  return true;
}

}  // namespace

void redirect_heap(const Plugin& plugin) {
  link_map* library = nullptr;
  if (dlinfo(plugin.library(), RTLD_DI_LINKMAP, static_cast<void*>(&library)) != 0) return;
  // If `free` cannot be redirected, the plugin keeps malloc: slower, and as right.
  if (!redirect(*library, "free", reinterpret_cast<void*>(pooled_free))) return;
  is_redirected =
      redirect(*library, "posix_memalign", reinterpret_cast<void*>(pooled_posix_memalign));
  redirect(*library, "aligned_alloc", reinterpret_cast<void*>(pooled_aligned_alloc));
}

void ReleaseWatch::wait() const {
  if (is_redirected && bytes_ >= 2 * PagePool::kSmallestBlock)
    plugin_heap().await_release(bytes_, seen_);
}

PagePool& plugin_heap() {
  static auto* pool = new PagePool;  // The plugin's threads outlive static destructors.
  return *pool;
}

}  // namespace instep::pjrt
