#include "certificate.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/pkcs12.h>

typedef struct {
  EVP_PKEY *key;
  X509 *own;
  STACK_OF(X509) * issuers;
} Identity;

static BIO *rewound(BIO *input) {
  (void)BIO_reset(input);
  return input;
}

/* OpenSSL would ask the terminal for a password that is NULL, so an absent one is "". */
static void read_key(Identity *identity, BIO *input, const char *password) {
  PKCS12 *bundle = d2i_PKCS12_bio(input, NULL);
  if (bundle) {
    PKCS12_parse(bundle, password, &identity->key, &identity->own, &identity->issuers);
    PKCS12_free(bundle);
    return;
  }
  identity->key = PEM_read_bio_PrivateKey(rewound(input), NULL, NULL, (void *)password);
  if (!identity->key) identity->key = d2i_PKCS8PrivateKey_bio(rewound(input), NULL, NULL, (void *)password);
  if (!identity->key) identity->key = d2i_PrivateKey_bio(rewound(input), NULL);
}

static void read_chain(Identity *identity, BIO *input) {
  identity->own = PEM_read_bio_X509(input, NULL, NULL, "");
  if (!identity->own) {
    identity->own = d2i_X509_bio(rewound(input), NULL);
    return;
  }
  if (!identity->issuers) identity->issuers = sk_X509_new_null();
  X509 *issuer = PEM_read_bio_X509(input, NULL, NULL, "");
  while (issuer && sk_X509_push(identity->issuers, issuer) > 0) issuer = PEM_read_bio_X509(input, NULL, NULL, "");
  X509_free(issuer);
}

static int write_pem(const Identity *identity, char *out, int capacity) {
  if (!identity->key) return MS_CERTIFICATE_NO_KEY;
  if (!identity->own) return MS_CERTIFICATE_NONE;
  if (!X509_check_private_key(identity->own, identity->key)) return MS_CERTIFICATE_MISMATCH;
  BIO *output = BIO_new(BIO_s_mem());
  bool ok = output && PEM_write_bio_PrivateKey(output, identity->key, NULL, NULL, 0, NULL, NULL) &&
            PEM_write_bio_X509(output, identity->own);
  for (int i = 0; ok && i < sk_X509_num(identity->issuers); i++) {
    ok = PEM_write_bio_X509(output, sk_X509_value(identity->issuers, i));
  }
  int length = ok && BIO_pending(output) <= capacity ? BIO_read(output, out, capacity) : MS_CERTIFICATE_SIZE;
  BIO_free(output);
  return length;
}

int ms_certificate_to_pem(const char *chain, int chain_length, const char *key, int key_length, const char *password,
                          char *out, int capacity) {
  Identity identity = {0};
  BIO *key_input = BIO_new_mem_buf(key, key_length);
  BIO *chain_input = BIO_new_mem_buf(chain, chain_length);
  if (key_input) read_key(&identity, key_input, password);
  if (chain_input && !identity.own) read_chain(&identity, chain_input);
  int length = write_pem(&identity, out, capacity);
  BIO_free(key_input);
  BIO_free(chain_input);
  EVP_PKEY_free(identity.key);
  X509_free(identity.own);
  sk_X509_pop_free(identity.issuers, X509_free);
  /* The error queue is shared with the host's TLS, which would trip over what we left there. */
  ERR_clear_error();
  return length;
}
