#include "segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <utility>

#include "errors.h"

namespace paddle_comm {
namespace {

void require(bool ok, const char* action) {
  if (!ok) throw CommError(std::string("cannot ") + action + ": " + std::strerror(errno));
}

std::string name_of(uint64_t token) { return "paddle-comm-" + std::to_string(token); }

struct flock lock_on(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

// The kernel reports a size of zero from the moment that a process starts to free its memory.
bool has_no_pages(int pid) {
  const int fd = open(("/proc/" + std::to_string(pid) + "/statm").c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return false;
  char first = 0;
  const bool empty = read(fd, &first, 1) == 1 && first == '0';
  close(fd);
  return empty;
}

}  // namespace

Segment::Segment(size_t bytes) : Segment() { map(bytes); }

Segment::Segment(uint64_t token, size_t bytes) : Segment() {
  fd_ = memfd_create(name_of(token).c_str(), MFD_CLOEXEC);
  require(fd_ >= 0 && fchmod(fd_, 0600) == 0, "create shared memory");
  do errno = posix_fallocate(fd_, 0, bytes);
  while (errno == EINTR);
  require(errno == 0, "reserve shared memory");
  map(bytes);
}

Segment::Segment(uint64_t token, size_t bytes, int pid, int fd) : Segment() {
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  // On another host, that path may be some other file, which must not be opened.
  char target[128] = {};
  if (readlink(path.c_str(), target, sizeof target - 1) < 0 ||
      !std::strstr(target, name_of(token).c_str())) {
    throw CommError("cannot see the memory of its host's first rank in /proc");
  }
  fd_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(fd_ >= 0, "open shared memory");
  if (lseek(fd_, 0, SEEK_END) != static_cast<off_t>(bytes)) {
    throw CommError("the first rank runs another version of paddle-comm");
  }
  map(bytes);
}

Segment::~Segment() {
  if (data_) munmap(data_, bytes_);
  if (fd_ >= 0) close(fd_);
}

void Segment::close_file() { close(std::exchange(fd_, -1)); }

void Segment::discard() const { madvise(data_, bytes_, MADV_REMOVE); }

void Segment::map(size_t bytes) {
  const int sharing = fd_ >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, sharing | MAP_POPULATE, fd_, 0);
  require(data != MAP_FAILED, "map shared memory");
  data_ = static_cast<std::byte*>(data);
  bytes_ = bytes;
}

// A record lock belongs to its process alone: a forked data loader does not keep it alive.
void Segment::mark_alive(int rank) const {
  struct flock lock = lock_on(rank);
  require(fcntl(fd_, F_SETLK, &lock) == 0, "lock shared memory");
}

bool Segment::is_alive(int rank) const {
  struct flock lock = lock_on(rank);
  return fcntl(fd_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool is_exiting(int pid) { return has_no_pages(pid) && !has_no_pages(getpid()); }

}  // namespace paddle_comm
