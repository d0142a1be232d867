#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace ft::server {

// Does slow work on files, in order, on a thread of its own. A chore that throws is logged. Those
// that have not begun at destruction are dropped, so each must be one that a restart finds again.
class Chores {
 public:
  Chores();

  // The future is ready once the chore has run or been dropped.
  std::future<void> Add(std::function<void()> chore);

 private:
  void Work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<std::pair<std::function<void()>, std::promise<void>>> chores_;
  std::jthread thread_;
};

}  // namespace ft::server
