#include "server/rpc/certificate.h"

#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <memory>

#include "common/errors.h"
#include "common/secure_random.h"
#include "common/text.h"

namespace ft::server {
namespace {

constexpr long kDaySeconds = 86'400;

void CheckSsl(bool ok) {
  if (!ok) throw std::runtime_error(ERR_error_string(ERR_get_error(), nullptr));
}

template <typename T, typename Free>
std::unique_ptr<T, Free> Own(T* object, Free free) {
  CheckSsl(object != nullptr);
  return {object, free};
}

std::string AlternativeNames(const std::vector<std::string>& hosts) {
  std::string names;
  for (const std::string& host : hosts) {
    in6_addr address{};
    const bool numeric = inet_pton(AF_INET, host.c_str(), &address) == 1 ||
                         inet_pton(AF_INET6, host.c_str(), &address) == 1;
    const bool plain = ToLower(host).find_first_not_of(
                           "abcdefghijklmnopqrstuvwxyz0123456789._*-") == std::string::npos;
    if (host.empty() || !(numeric || plain)) {
      throw UsageError("\"{}\" is not a host name or an address; leave out any port",
                       Printable(host));
    }
    names += fmt::format("{}{}:{}", names.empty() ? "" : ",", numeric ? "IP" : "DNS", host);
  }
  return names;
}

template <typename Write>
std::string ToPem(Write write) {
  const auto buffer = Own(BIO_new(BIO_s_mem()), BIO_free);
  CheckSsl(write(buffer.get()) == 1);
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(buffer.get(), &data);
  return {data, size};
}

}  // namespace

Certificate MakeCertificate(const std::vector<std::string>& hosts) {
  const auto key = Own(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free);
  const auto owned = Own(X509_new(), X509_free);
  X509* certificate = owned.get();
  CheckSsl(X509_set_version(certificate, X509_VERSION_3) == 1);
  CheckSsl(ASN1_INTEGER_set(X509_get_serialNumber(certificate), 1) == 1);
  // A day early, for clients whose clocks are behind.
  X509_gmtime_adj(X509_getm_notBefore(certificate), -kDaySeconds);
  X509_gmtime_adj(X509_getm_notAfter(certificate), 3650 * kDaySeconds);
  CheckSsl(X509_set_pubkey(certificate, key.get()) == 1);

  const std::string subject = "Finetuned " + SecureRandomText(8);
  X509_NAME* name = X509_get_subject_name(certificate);
  CheckSsl(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                      reinterpret_cast<const unsigned char*>(subject.c_str()), -1,
                                      -1, 0) == 1);
  CheckSsl(X509_set_issuer_name(certificate, name) == 1);

  const auto extend = [&](int kind, const std::string& value) {
    const auto extension =
        Own(X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()), X509_EXTENSION_free);
    CheckSsl(X509_add_ext(certificate, extension.get(), -1) == 1);
  };
  extend(NID_subject_alt_name, AlternativeNames(hosts));
  extend(NID_basic_constraints, "critical,CA:FALSE");
  extend(NID_ext_key_usage, "serverAuth");
  CheckSsl(X509_sign(certificate, key.get(), EVP_sha256()) > 0);

  return {.key = ToPem([&](BIO* out) {
            return PEM_write_bio_PrivateKey(out, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          }),
          .certificate = ToPem([&](BIO* out) { return PEM_write_bio_X509(out, certificate); })};
}

}  // namespace ft::server
