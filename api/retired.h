/* Keys and values from other releases of Firecracker, which its clients and guides use. */
#pragma once

#include "api/schema.h"

/* What to do in place of this key in an object with these fields, or NULL if it was never one of them. */
const char *retired_advice(const struct field *fields, const char *key);
