#include <csignal>
#include <unistd.h>

#include "instep/bindings/bindings.h"

namespace instep::bindings {
namespace {

std::atomic<pid_t> heeded_process = 0;

void exit_if_heeded(int /*number*/, siginfo_t* about, void* /*context*/) {
  if (about->si_pid == heeded_process) _exit(0);
}

}  // namespace

void bind_signals(pybind11::module_& module) {
  // Python's handlers are not told who sent a signal.
  module.def("heed_sigterm_only_from", [](pid_t process) {
    heeded_process = process;
    struct sigaction action{};
    action.sa_sigaction = exit_if_heeded;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigaction(SIGTERM, &action, nullptr);
  });
}

}  // namespace instep::bindings
