/* Keys that Firecracker once had, which old clients and old guides still use. */
#pragma once

#include "api/schema.h"

/* What to do in place of this key in an object with these fields, or NULL if it was never one of them. */
const char *retired_advice(const struct field *fields, const char *key);
