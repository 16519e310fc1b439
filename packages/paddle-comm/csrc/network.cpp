#include "network.h"

#include <array>

#include "errors.h"

namespace paddle_comm {
namespace {

using namespace std::chrono_literals;
using Cause = std::array<char, 1024>;

// The watchdog ends a wait. The link's own limit would close the connections before the others
// could be told why.
constexpr auto kForever = 24h * 365 * 10;
constexpr auto kWatchInterval = 50ms;
constexpr auto kTellingLimit = 2s;
// A peer's last words precede the loss of its connection, but another thread reads them.
constexpr auto kLastWordsLimit = 250ms;

Span span_of(Cause& cause) { return {reinterpret_cast<std::byte*>(cause.data()), cause.size()}; }

}  // namespace

Network::Network(std::unique_ptr<Link> link, Membership member)
    : link_(std::move(link)),
      member_(std::move(member)),
      listener_([this] { listen(); }),
      watchdog_([this] { watch(); }) {}

Network::~Network() {
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
    if (listening_) listening_->abort();
    changed_.notify_all();
  }
  listener_.join();
  watchdog_.join();
}

void Network::transfer(Tag tag, const std::vector<Piece>& sends, const std::vector<Piece>& receives,
                       const std::string& duty) {
  throw_if_failed();
  std::vector<std::pair<int, std::unique_ptr<Link::Transfer>>> transfers;
  int peer = 0;
  try {
    for (const Piece& piece : receives) {
      peer = piece.peer;
      transfers.emplace_back(peer, link_->receive(piece.span, peer, tag));
    }
    for (const Piece& piece : sends) {
      peer = piece.peer;
      transfers.emplace_back(peer, link_->send(piece.span, peer, tag));
    }
    for (auto& [other, started] : transfers) wait(*started, peer = other, duty);
  } catch (const CommError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception&) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kLastWordsLimit, [&] { return !failure_.empty(); });
    lock.unlock();
    fail(member_.name(peer) + " died, or lost its connection, and did not " + duty);
  }
}

void Network::wait(Link::Transfer& transfer, int peer, const std::string& duty) {
  std::unique_lock lock(mutex_);
  if (!failure_.empty()) transfer.abort();
  const std::string cause = member_.name(peer) + " did not " + duty;
  const auto entry = waits_.insert(waits_.end(), {&transfer, StallTimer(), cause});
  lock.unlock();

  std::exception_ptr error;
  bool is_complete = false;
  try {
    is_complete = transfer.wait(kForever);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  waits_.erase(entry);
  lock.unlock();
  if (error) std::rethrow_exception(error);
  if (!is_complete) fail("");  // only a fault aborts a wait
}

void Network::throw_if_failed() const {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw CommError(failure_);
}

void Network::record_fault(const std::string& cause) {
  const std::lock_guard lock(telling_);  // so that no thread raises, and exits, before they know
  if (adopt_fault(cause)) tell_peers(cause);
}

void Network::fail(const std::string& cause) {
  record_fault(cause);
  throw_if_failed();
  throw CommError(cause);
}

// Returns whether it is the first.
bool Network::adopt_fault(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) return false;
  failure_ = cause;
  for (const Wait& wait : waits_) wait.transfer->abort();
  changed_.notify_all();
  return true;
}

void Network::tell_peers(const std::string& cause) {
  Cause text{};
  cause.copy(text.data(), text.size() - 1);
  const auto unless_gone = [](auto action) {
    try {
      action();
    } catch (const std::exception&) {  // that peer needs no telling
    }
  };
  std::vector<std::unique_ptr<Link::Transfer>> transfers;
  for (int peer = 0; peer < member_.size(); ++peer) {
    if (peer == member_.rank) continue;
    unless_gone([&] { transfers.push_back(link_->send(span_of(text), peer, kFault)); });
  }
  for (const auto& transfer : transfers) unless_gone([&] { transfer->wait(kTellingLimit); });
}

void Network::listen() {
  std::unique_lock lock(mutex_);
  for (int reports = 1; reports < member_.size() && !is_closing_; ++reports) {
    Cause text{};
    std::unique_ptr<Link::Transfer> transfer;
    bool has_arrived = false;
    try {
      transfer = link_->receive(span_of(text), Link::kAnyPeer, kFault);
      listening_ = transfer.get();
      lock.unlock();
      has_arrived = transfer->wait(kForever);
    } catch (const std::exception&) {  // whoever waits for that peer will report it
    }
    if (lock) lock.unlock();
    if (has_arrived) adopt_fault(text.data());
    lock.lock();
    listening_ = nullptr;
  }
}

void Network::watch() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWatchInterval, [&] { return is_closing_; })) {
    for (Wait& wait : waits_) {
      if (!wait.stall.exceeds(member_.timeout_seconds)) continue;
      const std::string cause = wait.cause_if_late + " " + member_.within_timeout();
      lock.unlock();
      return record_fault(cause);
    }
  }
}

}  // namespace paddle_comm
