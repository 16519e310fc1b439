#include "redirect.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <stdexcept>

namespace paddle_comm {
namespace {

// glibc has already added the library's address to the entries that are pointers.
uintptr_t dynamic_entry(const link_map& library, int tag) {
  for (const ElfW(Dyn)* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_ptr;
  }
  return 0;
}

void overwrite(uintptr_t slot, void* value) {
  const uintptr_t page = getpagesize();
  if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE) != 0) {
    throw std::runtime_error("cannot write to Paddle's table of imports");
  }
  *reinterpret_cast<void**>(slot) = value;
}

}  // namespace

void redirect(const void* neighbor, const std::string& prefix, const std::string& part,
              void* replacement) {
  Dl_info info;
  link_map* library = nullptr;
  if (!dladdr1(neighbor, &info, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP)) {
    throw std::runtime_error("cannot find Paddle's library");
  }
  const auto* imports = reinterpret_cast<const ElfW(Rela)*>(dynamic_entry(*library, DT_JMPREL));
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic_entry(*library, DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(dynamic_entry(*library, DT_STRTAB));
  const size_t count = dynamic_entry(*library, DT_PLTRELSZ) / sizeof *imports;

  bool is_found = false;
  for (size_t i = 0; i < count; ++i) {
    const char* name = names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name;
    if (std::strncmp(name, prefix.c_str(), prefix.size()) || !std::strstr(name, part.c_str())) {
      continue;
    }
    overwrite(library->l_addr + imports[i].r_offset, replacement);
    is_found = true;
  }
  if (!is_found) throw std::runtime_error(std::string(info.dli_fname) + " calls no " + prefix);
}

}  // namespace paddle_comm
