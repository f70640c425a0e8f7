/* The test groups that use verbs_fixture.h. Each returns its number of failed tests. */
#pragma once
#include "verbs_fixture.h"

int run_traffic_tests(void);
int run_address_tests(void);
int run_failure_tests(void);
int run_resource_tests(void);

/* Most tests need only the first pair. */
static struct verbs_pair *const pair = &fixture.pairs[0];
static struct verbs_endpoint *const initiator = &fixture.pairs[0].initiator;
static struct verbs_endpoint *const responder = &fixture.pairs[0].responder;

/* The hosts of the initiator and the responder. */
static struct fake_host *const local_host = &fake.hosts[0];
static struct fake_host *const remote_host = &fake.hosts[1];
