#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace ft::server {

// Wakes the threads that wait for news of a job or a worker. A ring carries nothing and never
// waits, so a listener that has stalled holds nobody up. Any thread may call.
class Doorbells {
 public:
  class Listener {
   public:
    Listener(Doorbells& bells, const std::string& name) : bells_(bells) {
      const std::scoped_lock lock(bells_.mutex_);
      entry_ = bells_.listeners_.emplace(name, this);
    }
    Listener(const Listener&) = delete;
    ~Listener() {
      const std::scoped_lock lock(bells_.mutex_);
      bells_.listeners_.erase(entry_);
    }

    // Whether the bell has rung since the last call. Waits up to `timeout` for it to.
    bool Wait(std::chrono::milliseconds timeout) {
      std::unique_lock lock(bells_.mutex_);
      woken_.wait_for(lock, timeout, [&] { return rung_; });
      return std::exchange(rung_, false);
    }

   private:
    friend class Doorbells;

    void Ring() {
      rung_ = true;
      woken_.notify_one();
    }

    Doorbells& bells_;
    std::multimap<std::string, Listener*>::iterator entry_;
    std::condition_variable woken_;
    bool rung_ = false;
  };

  void Ring(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    for (auto [entry, end] = listeners_.equal_range(name); entry != end; ++entry) {
      entry->second->Ring();
    }
  }

  void RingAll() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [name, listener] : listeners_) listener->Ring();
  }

 private:
  std::mutex mutex_;
  std::multimap<std::string, Listener*> listeners_;
};

}  // namespace ft::server
