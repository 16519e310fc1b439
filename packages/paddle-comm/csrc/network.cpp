#include "network.h"

#include <array>
#include <future>
#include <set>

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
constexpr auto kPollLimit = 100ms;

Span span_of(Cause& cause) { return {reinterpret_cast<std::byte*>(cause.data()), cause.size()}; }

// The link cannot be polled, and reaching the limit of a wait would break it.
bool is_complete(Link::Transfer& transfer) {
  auto result = std::async(std::launch::async, [&] { return transfer.wait(kForever); });
  if (result.wait_for(kPollLimit) == std::future_status::timeout) transfer.abort();
  return result.get();
}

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
    // Every late peer is named, since the first may only be waiting for another on its host.
    StallTimer stall;
    std::set<int> late;
    for (auto& [other, started] : transfers) {
      peer = other;
      if (late.count(peer)) continue;
      if (!(late.empty() ? wait(*started, stall) : is_complete(*started))) late.insert(peer);
    }
    std::string names;
    for (const int each : late) names += (names.empty() ? "" : " and ") + member_.name(each);
    if (!late.empty()) fail(names + " did not " + duty + " " + member_.within_timeout());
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

// Returns false at the timeout.
bool Network::wait(Link::Transfer& transfer, StallTimer& stall) {
  std::unique_lock lock(mutex_);
  if (!failure_.empty()) transfer.abort();
  const auto entry = waits_.insert(waits_.end(), {&transfer, &stall});
  lock.unlock();

  std::exception_ptr error;
  bool has_finished = false;
  try {
    has_finished = transfer.wait(kForever);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  waits_.erase(entry);
  const bool has_failed = !failure_.empty();
  lock.unlock();
  if (error) std::rethrow_exception(error);
  if (!has_finished && has_failed) fail("");
  return has_finished;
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
    for (const Wait& wait : waits_) {
      if (wait.stall->exceeds(member_.timeout_seconds)) wait.transfer->abort();
    }
  }
}

}  // namespace paddle_comm
