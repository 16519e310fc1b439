#include "rings.h"

#include <map>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "redirect.h"

namespace paddle_comm {
namespace {

class Ring final : public dist::CommContext {
 public:
  explicit Ring(std::shared_ptr<Group> group) : CommContext(0, 0) {
    assign(std::move(group));
    const phi::CPUContext& shared = shared_context();
    context_.SetAllocator(&shared.GetAllocator());
    context_.SetHostAllocator(&shared.GetHostAllocator());
    context_.SetZeroAllocator(&shared.GetZeroAllocator());
    context_.SetHostZeroAllocator(&shared.GetHostZeroAllocator());
    context_.SetGenerator(shared.GetGenerator());
    context_.SetHostGenerator(shared.GetHostGenerator());
    context_.SetCommContext(this);
  }

  void assign(std::shared_ptr<Group> group) {
    rank_ = group->GetRank();
    size_ = group->GetSize();
    group_ = std::move(group);
  }
  Group& group() const { return *group_; }
  phi::CPUContext& context() const { return context_; }

 private:
  // Neither is ever freed, since Paddle frees its rings after Python has exited.
  std::shared_ptr<Group>& group_ = *new std::shared_ptr<Group>;
  phi::CPUContext& context_ = *new phi::CPUContext(phi::CPUPlace());
};

Ring* find_ring(int ring_id) {
  const auto& rings = dist::CommContextManager::GetInstance();
  const std::string key = std::to_string(ring_id);
  return rings.Has(key) ? dynamic_cast<Ring*>(rings.Get(key)) : nullptr;
}

Group& group_in(dist::CommContext* context) {
  if (auto* ring = dynamic_cast<Ring*>(context)) return ring->group();
  throw CommError(
      "this op's ring_id is not that of a group which this rank is in. Create the group with "
      "init_parallel_env() or new_group() before the op's first run");
}

GroupForRanks* group_for_ranks;

dist::CommContext* ring_for_ranks(const phi::DeviceContext&, const std::vector<int64_t>& ranks) {
  static auto* rings = new std::map<std::vector<int64_t>, Ring*>;
  Ring*& ring = (*rings)[ranks];
  if (!ring) ring = new Ring((*group_for_ranks)(ranks));
  return ring;
}

// Paddle asks for this on the ranks outside a tensor's mesh, and crashes without a plug-in device.
phi::Place default_place() { return phi::CPUPlace(); }

// Wraps the function with which an executor picks an op's device context, and puts its ring there.
template <class... Arguments>
struct ContextPicker {
  static inline phi::DeviceContext* (*stock)(Arguments...);

  static phi::DeviceContext* pick(Arguments... arguments) {
    shared_context().SetCommContext(nullptr);
    phi::DeviceContext* picked = stock(arguments...);
    auto* ring = dynamic_cast<Ring*>(shared_context().GetCommContext());
    shared_context().SetCommContext(nullptr);
    return ring ? &ring->context() : picked;
  }

  static void install(const char* name) { stock = redirect(Library::kPaddle, name, "", pick); }
};

// An executor runs its kernels on other threads than the one that raises their errors.
std::mutex op_error_mutex;
std::exception_ptr& op_error = *new std::exception_ptr;

std::exception_ptr exchange_op_error(std::exception_ptr error) {
  const std::lock_guard lock(op_error_mutex);
  return std::exchange(op_error, std::move(error));
}

}  // namespace

void redirect_rings(GroupForRanks for_ranks) {
  group_for_ranks = new GroupForRanks(std::move(for_ranks));
  redirect(Library::kPhi, "_ZN3phi11distributed22CreateOrGetCommContext", "", ring_for_ranks);
  for (const Library library : {Library::kPaddle, Library::kPhi}) {
    redirect(library, "_ZN3phi11distributed15GetDefaultPlace", "", default_place);
  }
  // These are PIR's executor and the older one. Their pointers and references pass through unread.
  ContextPicker<void*, void*, void*, void*, int>::install(
      "_ZN6paddle9framework18ParseDeviceContext");
  ContextPicker<void*, void*>::install(
      "_ZNK6paddle9framework11interpreter14StreamAnalyzer18ParseDeviceContext");
}

void serve_ring(std::shared_ptr<Group> group) {
  const int id = group->GetGid();
  if (Ring* ring = find_ring(id)) return ring->assign(std::move(group));
  dist::CommContextManager::GetInstance().Emplace(std::to_string(id),
                                                  std::make_unique<Ring>(std::move(group)));
}

void select_ring(int ring_id) { shared_context().SetCommContext(find_ring(ring_id)); }

Group& group_of(const phi::CPUContext& context) { return group_in(context.GetCommContext()); }

Group& group_of(int ring_id) { return group_in(find_ring(ring_id)); }

phi::CPUContext& shared_context() {
  return *static_cast<phi::CPUContext*>(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
}

void run_op(const std::function<void()>& body) {
  try {
    body();
  } catch (...) {
    shared_context().SetCommContext(nullptr);
    exchange_op_error(std::current_exception());
    throw;
  }
  shared_context().SetCommContext(nullptr);
}

std::exception_ptr recover_op_error(std::exception_ptr thrown) {
  const std::exception_ptr original = exchange_op_error(nullptr);
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return original && typeid(error) == typeid(std::exception) ? original : thrown;
  } catch (...) {
    return thrown;
  }
}

}  // namespace paddle_comm
