#include "core/state_lock.h"

#include <pthread.h>

namespace paddle_tune {
namespace {

std::mutex mutex;
const int registered =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::unique_lock<std::mutex> lock_state() { return std::unique_lock(mutex); }

}  // namespace paddle_tune
