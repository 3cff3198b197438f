// A packaged CAF is not built for ThreadSanitizer, which therefore cannot see the atomics in its
// mailboxes and reference counts. These wrappers state the order that those atomics give.
#ifdef __SANITIZE_THREAD__

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <caf/blocking_actor.hpp>
#include <caf/detail/sync_request_bouncer.hpp>
#include <caf/scheduled_actor.hpp>

namespace {

template <class Function>
Function* original(const char* symbol) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, symbol));
}

using Enqueue = void(void*, caf::mailbox_element_ptr, caf::execution_unit*);

}  // namespace

void caf::scheduled_actor::enqueue(mailbox_element_ptr element, execution_unit* unit) {
  __tsan_release(element.get());
  original<Enqueue>(
      "_ZN3caf15scheduled_actor7enqueueESt10unique_ptrINS_15mailbox_elementENS_6detail8disposerEEPN"
      "S_14execution_unitE")(this, std::move(element), unit);
}

void caf::blocking_actor::enqueue(mailbox_element_ptr element, execution_unit* unit) {
  __tsan_release(element.get());
  original<Enqueue>(
      "_ZN3caf14blocking_actor7enqueueESt10unique_ptrINS_15mailbox_elementENS_6detail8disposerEEPNS"
      "_14execution_unitE")(this, std::move(element), unit);
}

auto caf::scheduled_actor::reactivate(mailbox_element& element) -> activation_result {
  __tsan_acquire(&element);
  __tsan_acquire(ctrl());
  const activation_result result = original<activation_result(void*, mailbox_element&)>(
      "_ZN3caf15scheduled_actor10reactivateERNS_15mailbox_elementE")(this, element);
  __tsan_release(ctrl());
  return result;
}

auto caf::blocking_actor::mailbox_visitor::operator()(mailbox_element& element)
    -> intrusive::task_result {
  __tsan_acquire(&element);
  return original<intrusive::task_result(void*, mailbox_element&)>(
      "_ZN3caf14blocking_actor15mailbox_visitorclERNS_15mailbox_elementE")(this, element);
}

// An actor that ends passes each unread message to this, and then frees it.
void caf::detail::sync_request_bouncer::operator()(const mailbox_element& element) const {
  __tsan_acquire(const_cast<mailbox_element*>(&element));
  original<void(const void*, const mailbox_element&)>(
      "_ZNK3caf6detail20sync_request_bouncerclERKNS_15mailbox_elementE")(this, element);
}

#endif
