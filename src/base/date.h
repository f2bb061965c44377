/* The calendar, without gmtime_r, which takes a lock and opens the time zone's file. Safe in a signal handler. */
#pragma once

#include <stdint.h>

struct date {
	uint32_t year;
	uint8_t month;   /* 1 to 12 */
	uint8_t day;     /* 1 to 31 */
	uint8_t weekday; /* 0 is Sunday */
	uint8_t hour;
	uint8_t minute;
	uint8_t second;
};

/* In UTC, from the seconds since 1970. */
struct date date_of(uint64_t seconds);
