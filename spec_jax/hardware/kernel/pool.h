// Shares short jobs among threads.
//
// A product takes tens of microseconds, about as long as waking a thread of XLA's pool, so these
// helpers stay awake briefly between jobs. Nobody waits for a helper to turn up: the caller works
// too and takes over whatever is unclaimed, so a busy machine costs only its share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>

#include "read_ahead.h"

namespace spec_jax {

class Pool {
 public:
  explicit Pool(int threads) : threads_(threads), shares_(new Share[threads]) {
    for (int id = 1; id < threads; ++id) std::thread([this, id] { Help(id); }).detach();
  }

  // Calls task(i) for every i below count. `cost` is the job's size in multiplications.
  template <typename Task>
  void Run(int64_t count, int64_t cost, const Task& task) {
    const int threads = std::min<int64_t>({threads_, count, cost / kCostPerThread});
    std::unique_lock<std::mutex> turn(turn_, std::defer_lock);
    if (threads < 2 || !turn.try_lock()) {
      for (int64_t i = 0; i < count; ++i) task(i);
      return;
    }
    std::fegetenv(&arithmetic_);
    task_ = &task;
    call_ = [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); };
    for (int id = 0; id < threads; ++id) {
      shares_[id].next.store(count * id / threads, std::memory_order_relaxed);
      shares_[id].end = count * (id + 1) / threads;
    }
    sharers_ = threads;
    ++job_;
    posted_.Ring();
    Work(0, threads);
    sharers_ = 0;
    left_.Await([this] { return working_ == 0; });
  }

 private:
  static constexpr int64_t kCostPerThread = 1 << 16;

  // Consecutive tasks, so that each thread reads memory in one stream.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  // A condition that is polled for a moment and then slept on.
  class Bell {
   public:
    template <typename Ready>
    void Await(const Ready& ready) {
      for (ReadAhead& ahead = ReadAhead::OfThisThread(); !ready() && ahead.Step();) {
      }
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
      while (std::chrono::steady_clock::now() < deadline) {
        if (ready()) return;
        std::this_thread::yield();  // Anything else that wants this core gets it.
      }
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      rung_.wait(lock, ready);
      --sleepers_;
    }

    void Ring() {
      if (sleepers_ == 0) return;
      { std::lock_guard<std::mutex> lock(mutex_); }
      rung_.notify_all();
    }

   private:
    std::mutex mutex_;
    std::condition_variable rung_;
    std::atomic<int> sleepers_{0};
  };

  void Work(int id, int threads) {
    for (int step = 0; step < threads; ++step) {
      Share& share = shares_[(id + step) % threads];
      for (int64_t i; (i = share.next++) < share.end;) call_(task_, i);
    }
  }

  void Help(int id) {
    for (uint64_t seen = 0;;) {
      posted_.Await([&] { return job_ != seen; });
      seen = job_;
      // Announced before sharers_ is read, so the job cannot end under this thread.
      ++working_;
      if (const int threads = sharers_; id < threads) {
        std::fesetenv(&arithmetic_);
        Work(id, threads);
      }
      if (--working_ == 0) left_.Ring();
    }
  }

  const int threads_;
  const std::unique_ptr<Share[]> shares_;
  std::mutex turn_;
  std::fenv_t arithmetic_;  // XLA's threads flush denormals, and a helper must round as they do.
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  alignas(64) std::atomic<uint64_t> job_{0};
  std::atomic<int> sharers_{0};  // Zero between jobs.
  alignas(64) std::atomic<int> working_{0};
  Bell posted_, left_;
};

}  // namespace spec_jax
