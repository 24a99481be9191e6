#include "core/cpu/threads.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <fstream>
#include <mutex>
#include <system_error>
#include <thread>

#include "core/integer.h"

namespace paddle_tune::cpu {
namespace {

constexpr double kLeastSharedWork = 2e5;  // Below this, waking a thread costs more than it saves.

class Job {
 public:
  Job(int64_t count, const std::function<void(int64_t)>& task) : count_(count), task_(task) {}

  void work() {
    try {
      for (int64_t index; (index = next_++) < count_;) task_(index);
    } catch (...) {
      next_ = count_;
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_;
  const std::function<void(int64_t)>& task_;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

class Pool {
 public:
  // Never destroyed, since its threads outlive main. A forked child has none and starts anew.
  static Pool& of_this_process() {
    static std::atomic<Pool*> current{nullptr};
    Pool* pool = current;
    if (pool && pool->process_ == getpid()) return *pool;
    Pool* const fresh = new Pool;
    if (!current.compare_exchange_strong(pool, fresh)) {
      delete fresh;
      return *pool;
    }
    fresh->start_threads();
    return *fresh;
  }

  void run(Job& job) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return job.work();
    {
      const std::lock_guard lock(mutex_);
      job_ = &job;
      ++jobs_posted_;
    }
    posted_.notify_all();
    job.work();
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    finished_.wait(lock, [this] { return helping_ == 0; });
  }

 private:
  void start_threads() {
    try {
      for (int i = 1; i < thread_count(); ++i) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the process's thread limit, jobs still finish on the threads that there are.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (uint64_t served = 0;;) {
      posted_.wait(lock, [&] { return job_ && jobs_posted_ != served; });
      served = jobs_posted_;
      Job& job = *job_;
      ++helping_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--helping_ == 0) finished_.notify_one();
    }
  }

  const pid_t process_ = getpid();
  std::mutex turn_;   // Held by the caller whose job the pool serves.
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  uint64_t jobs_posted_ = 0;
  int helping_ = 0;
};

int count_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  int64_t quota = 0, period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && quota > 0 && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
  return std::max<int64_t>(cores, 1);
}

}  // namespace

int thread_count() {
  static const int count = count_cores();
  return count;
}

void parallel_for(int64_t count, double work, const std::function<void(int64_t)>& task) {
  Job job(count, task);
  if (count > 1 && work >= kLeastSharedWork) {
    Pool::of_this_process().run(job);
  } else {
    job.work();
  }
  job.rethrow();
}

}  // namespace paddle_tune::cpu
