// The input is a template.

#include "worker/data/jinja/template.h"

#include <cstdlib>

#include "worker/data/value/json.h"

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  using namespace ft::data;
  static const Value messages = ParseJson(R"([{"role": "user", "content": " é\n<b>"},
      {"role": "assistant", "content": "a, b", "n": [1, 2.5, null, 99999999999999999999]}])");
  static const Dict variables = {{"messages", messages.From(1)}, {"s", "x y"}};
  try {
    const Text text = jinja::Template({bytes, size}).Render(variables, "2025-01-01").text;
    size_t previous_end = 0;
    for (const Text::Run& run : text.runs) {
      if (run.begin < previous_end || run.end <= run.begin || run.end > text.bytes.size()) abort();
      previous_end = run.end;
    }
  } catch (const ft::InputError&) {
    return 0;
  }
  return 0;
}
