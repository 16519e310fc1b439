#include "segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

#include "errors.h"

namespace paddle_comm {
namespace {

void require(bool ok, const char* action) {
  if (!ok) throw CommError(std::string("cannot ") + action + ": " + std::strerror(errno));
}

std::string name_of(uint64_t token) { return "paddle-comm-" + std::to_string(token); }

struct flock lock_on(int rank) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Segment::Segment(uint64_t token, size_t bytes) : Segment(bytes) {
  fd_ = memfd_create(name_of(token).c_str(), MFD_CLOEXEC);
  require(fd_ >= 0 && fchmod(fd_, 0600) == 0, "create shared memory");
  do errno = posix_fallocate(fd_, 0, bytes);
  while (errno == EINTR);
  require(errno == 0, "reserve shared memory");
  map();
}

Segment::Segment(uint64_t token, size_t bytes, int pid, int fd) : Segment(bytes) {
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  // On another host, that path may be some other file, which must not be opened.
  char target[128] = {};
  if (readlink(path.c_str(), target, sizeof target - 1) < 0 ||
      !std::strstr(target, name_of(token).c_str())) {
    throw CommError("cannot see the first rank, which has another host, container or user");
  }
  fd_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(fd_ >= 0, "open shared memory");
  if (lseek(fd_, 0, SEEK_END) != static_cast<off_t>(bytes)) {
    throw CommError("the first rank runs another version of paddle-comm");
  }
  map();
}

Segment::~Segment() {
  if (data_) munmap(data_, bytes_);
  if (fd_ >= 0) close(fd_);
}

void Segment::map() {
  void* data = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd_, 0);
  require(data != MAP_FAILED, "map shared memory");
  data_ = static_cast<std::byte*>(data);
}

// A record lock belongs to its process alone: a forked data loader does not keep it alive.
void Segment::attend(int rank) const {
  struct flock lock = lock_on(rank);
  require(fcntl(fd_, F_SETLK, &lock) == 0, "lock shared memory");
}

bool Segment::is_attended(int rank) const {
  struct flock lock = lock_on(rank);
  return fcntl(fd_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace paddle_comm
