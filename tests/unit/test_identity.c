/* Matching of certificate names, and translation of client addresses. */
#include "crypto/identity.h"
#include "peer/client_address.h"
#include "support/certificates.h"
#include "support/check.h"

#include <stdio.h>

#define WEB "spiffe://prod/ns/shop/web"

static bool certificate_matches(struct certificate_params params, const char *patterns)
{
    struct identity identity;
    struct certificate certificate = certificate_create(params);
    identity_from_certificate(certificate.x509, &identity);
    bool result = identity_matches(identity.names, patterns);
    assert_int_equal(identity_certificate_matches(certificate.x509, patterns), result);
    certificate_free(&certificate);
    return result;
}

static void names_match_exactly_or_by_an_explicit_prefix(void **)
{
    const struct identity identity = {"db.test spiffe://prod/ns/shop"};
    assert_true(identity_matches(identity.names, "other DB.test"));
    assert_true(identity_matches(identity.names, "spiffe://prod/*"));
    assert_false(identity_matches(identity.names,
                                  "db db.test.evil b.test spiffe://prod spiffe://prod/ns/SHOP"));
    assert_true(identity_matches("", "*"));
    assert_false(identity_matches("", "db*"));
}

static void names_match_as_in_https_and_spiffe(void **)
{
    static const struct {
        const char *names, *patterns;
        bool expected;
    } cases[] = {
        {"DNS:db.prod.test", "DB.prod.test", true},
        {"DNS:db.prod.test", "db.prod.test.", true},
        {"DNS:db.prod.test", "Db.*", true},
        {"DNS:db.prod.test", ".prod.test prod.test db.prod", false},
        {"DNS:*.prod.test", "db.prod.test", true},
        {"DNS:*.prod.test", "DB.Prod.Test.", true},
        {"DNS:*.prod.test", "prod.test .prod.test .a.prod.test a.db.prod.test dbprod.test db.*",
         false},
        {"DNS:*.test", "prod.test", false},
        {"DNS:*b.prod.test,DNS:d*.prod.test,DNS:db.*.test,DNS:*", "db.prod.test", false},
        {nullptr, "subject*", false},
        {nullptr, "*", true},

        {"DNS:" WEB, WEB " spiffe://prod/* spiffe*", false},
        {"URI:db.prod.test", "db.prod.test db*", false},
        {"URI:db.prod.test:5432", "db.prod.*", false},
        {"email:db.prod.test", "db.prod.test", false},
        {"URI:urn:shop:web,URI:https://shop.test/web", "https://shop.test/*", true},

        {"URI:" WEB, WEB, true},
        {"URI:" WEB, "spiffe*", true},
        {"URI:" WEB ",DNS:web.test", "spiffe://prod/ns/shop/*", true},
        {"URI:" WEB ",URI:spiffe://prod/ns/db/main", "spiffe://*", false},
        {"URI:" WEB ",URI:urn:shop:web", WEB, false},
        {"URI:" WEB ",URI:urn:shop:web,DNS:web.test", "web.test", true},
        {"URI:spiffe://prod/ns/shop/.web..", "spiffe://prod/*", true},
        {"URI:spiffe://prod/ns/shop/../db", "spiffe://*", false},
        {"URI:spiffe://prod/ns/shop/%2e%2e/db", "spiffe://*", false},
        {"URI:spiffe://prod/ns/shop/", "spiffe://*", false},
        {"URI:spiffe://prod/ns/shop/a?b", "spiffe://*", false},
        {"URI:spiffe://prod", "spiffe://*", false},
        {"URI:spiffe:///web", "spiffe://*", false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (certificate_matches((struct certificate_params){.names = cases[i].names},
                                cases[i].patterns) != cases[i].expected)
            fail_msg("case %zu, with the patterns %s", i, cases[i].patterns);
}

static void certificate_that_may_sign_has_no_spiffe_id(void **)
{
    const char *names = "URI:" WEB ",DNS:web.test";
    assert_true(certificate_matches(
        (struct certificate_params){.names = names, .key_usage = "digitalSignature"}, WEB));
    assert_false(certificate_matches(
        (struct certificate_params){.names = names, .key_usage = "keyCertSign"}, WEB));
    assert_false(certificate_matches(
        (struct certificate_params){.names = names, .key_usage = "cRLSign"}, WEB));
    assert_false(
        certificate_matches((struct certificate_params){.names = names, .is_ca = true}, WEB));
    assert_true(certificate_matches((struct certificate_params){.names = names, .is_ca = true},
                                    "web.test"));
}

static void host_is_found_among_more_names_than_an_identity_holds(void **)
{
    char names[KIB(2)] = "DNS:first.test";
    for (int i = 1; i < 100; i++)
        snprintf(names + strlen(names), sizeof names - strlen(names), ",DNS:host%d.test", i);
    struct identity identity;
    struct certificate certificate =
        certificate_create((struct certificate_params){.names = names});
    assert_int_equal(identity_from_certificate(certificate.x509, &identity), 36);
    assert_true(identity_certificate_matches(certificate.x509, "host99.test"));
    certificate_free(&certificate);
}

static struct address parse_address(const char *text)
{
    struct endpoint endpoint;
    struct address address;
    struct error err;
    assert_true(endpoint_parse(text, &endpoint, &err));
    assert_true(endpoint_to_address(&endpoint, &address));
    return address;
}

static void remote_client_never_appears_as_loopback(void **)
{
    static const struct {
        const char *peer;
        bool same_netns;
        const char *reported, *expected;
    } cases[] = {
        {"192.0.2.1:9", false, "198.51.100.7:5", "198.51.100.7:5"},
        {"192.0.2.1:9", false, "127.0.0.1:5", "192.0.2.1:5"},
        {"192.0.2.1:9", true, "127.0.0.9:5", "192.0.2.1:5"},
        {"192.0.2.1:9", false, "[::1]:5", "192.0.2.1:5"},
        {"192.0.2.1:9", false, "[::ffff:127.0.0.1]:5", "192.0.2.1:5"},
        {"192.0.2.1:9", false, "0.0.0.0:5", "192.0.2.1:5"},
        {"192.0.2.1:9", false, "unix:/client", "192.0.2.1:0"},
        {"[::ffff:192.0.2.1]:9", false, "127.0.0.1:5", "192.0.2.1:5"},
        {"[2001:db8::1]:9", false, "127.0.0.1:5", "[2001:db8::1]:5"},
        {"127.0.0.6:9", true, "127.0.0.1:5", "0.0.0.0:5"},
        {"127.0.0.1:9", false, "127.0.0.1:5", "0.0.0.0:5"},
        {"unix:/peers", false, "unix:/client", "0.0.0.0:0"},
        {"127.0.0.1:9", true, "[::1]:5", "[::1]:5"},
        {"127.0.0.1:9", true, "unix:/client", "127.0.0.1:0"},
        {"unix:/peers", true, "127.0.0.9:5", "127.0.0.9:5"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct address peer = parse_address(cases[i].peer);
        struct address client = parse_address(cases[i].reported);
        struct client_origin origin = client_origin_from_peer(&peer, &peer, cases[i].same_netns);
        struct ip_port reported = address_to_ip_port(&client);
        struct ip_port translated = client_address_translate(&origin, &reported);
        struct address actual = address_from_ip(translated.ip, translated.ip_len, translated.port);
        assert_string_equal(address_format(&actual).text, cases[i].expected);
    }
}

static void caller_is_local_only_if_link_and_client_are_on_our_loopback(void **)
{
    static const struct {
        const char *peer, *client;
        bool same_netns, is_remote;
    } cases[] = {
        {"127.0.0.1:9", "127.0.0.1:5", true, false},
        {"[::ffff:127.0.0.1]:9", "[::1]:5", true, false},
        {"unix:/peers", "unix:/client", true, false},
        {"127.0.0.1:9", "127.0.0.1:5", false, true},
        {"unix:/peers", "unix:/client", false, true},
        {"127.0.0.6:9", "127.0.0.1:5", true, true},
        {"192.0.2.1:9", "127.0.0.1:5", true, true},
        {"127.0.0.1:9", "127.0.0.6:5", true, true},
        {"127.0.0.1:9", "192.0.2.7:5", true, true},
        {"127.0.0.1:9", "0.0.0.0:5", true, true},
    };
    struct address local = parse_address("192.0.2.2:7471");
    struct ip_port local_ip = {.ip_len = 4, .ip = {192, 0, 2, 2}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct address peer = parse_address(cases[i].peer);
        struct address client = parse_address(cases[i].client);
        struct client_origin origin = client_origin_from_peer(&peer, &local, cases[i].same_netns);
        struct ip_port reported = address_to_ip_port(&client);
        struct caller caller = client_origin_get_caller(&origin, &reported);
        assert_int_equal(caller.is_remote, cases[i].is_remote);
        assert_int_equal(ip_port_equal(&caller.arrival_ip, &local_ip), cases[i].is_remote);
    }
}

static void localhost_excludes_other_loopback_addresses(void **)
{
    static const char *const local[] = {"127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1",
                                        "unix:/a"};
    static const char *const others[] = {"127.0.0.6:1", "[::6]:1", "[::ffff:127.0.0.6]:1",
                                         "192.0.2.1:1"};
    for (size_t i = 0; i < COUNT_OF(local); i++) {
        struct address addresses[] = {parse_address(local[i]), parse_address(others[i])};
        assert_true(address_is_localhost(&addresses[0]));
        assert_false(address_is_localhost(&addresses[1]));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_match_exactly_or_by_an_explicit_prefix),
        cmocka_unit_test(names_match_as_in_https_and_spiffe),
        cmocka_unit_test(certificate_that_may_sign_has_no_spiffe_id),
        cmocka_unit_test(host_is_found_among_more_names_than_an_identity_holds),
        cmocka_unit_test(remote_client_never_appears_as_loopback),
        cmocka_unit_test(caller_is_local_only_if_link_and_client_are_on_our_loopback),
        cmocka_unit_test(localhost_excludes_other_loopback_addresses),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
