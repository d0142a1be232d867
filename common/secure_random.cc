#include "common/secure_random.h"

#include <unistd.h>

#include "common/files.h"

namespace ft {

std::string SecureRandomText(int length) {
  std::string text(length, '\0');
  if (getentropy(text.data(), text.size()) != 0) ThrowErrno("getentropy");
  for (char& c : text) c = "0123456789abcdefghjkmnpqrstvwxyz"[c & 31];
  return text;
}

}  // namespace ft
