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

void* redirect_address(Library which, const std::string& prefix, const std::string& part,
                       void* replacement) {
  const char* file = which == Library::kPaddle ? "libpaddle.so" : "libphi_core.so";
  void* handle = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
  link_map* library = nullptr;
  if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library) != 0) {
    throw std::runtime_error(std::string("Paddle has not loaded ") + file);
  }
  const auto* imports = reinterpret_cast<const ElfW(Rela)*>(dynamic_entry(*library, DT_JMPREL));
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic_entry(*library, DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(dynamic_entry(*library, DT_STRTAB));
  const size_t count = dynamic_entry(*library, DT_PLTRELSZ) / sizeof *imports;

  void* original = nullptr;
  for (size_t i = 0; i < count; ++i) {
    const char* name = names + symbols[ELF64_R_SYM(imports[i].r_info)].st_name;
    if (std::strncmp(name, prefix.c_str(), prefix.size()) || !std::strstr(name, part.c_str())) {
      continue;
    }
    overwrite(library->l_addr + imports[i].r_offset, replacement);
    original = dlsym(handle, name);
  }
  if (!original) throw std::runtime_error(std::string(file) + " calls no " + prefix);
  return original;
}

}  // namespace paddle_comm
