#pragma once

#include <string>

namespace ft {

// Unguessable lower-case letters and digits, five bits each, with none that is easily misread.
std::string SecureRandomText(int length);

}  // namespace ft
