#include "base/date.h"

#include <time.h>

#define SECONDS_PER_DAY 86400
#define FIRST_WEEKDAY 4 /* 1970 began on a Thursday */

static uint32_t month_length(const struct date *date)
{
	static const uint8_t lengths[] = { 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 };

	return date->month == 2 && __isleap(date->year) ? 29 : lengths[date->month - 1];
}

struct date date_of(uint64_t seconds)
{
	uint64_t days = seconds / SECONDS_PER_DAY;
	struct date date = {
		.year = 1970,
		.month = 1,
		.weekday = (uint8_t)((days + FIRST_WEEKDAY) % 7),
		.hour = (uint8_t)(seconds / 3600 % 24),
		.minute = (uint8_t)(seconds / 60 % 60),
		.second = (uint8_t)(seconds % 60),
	};

	while (days >= month_length(&date)) {
		days -= month_length(&date);
		date.year += date.month == 12;
		date.month = (uint8_t)(date.month % 12 + 1);
	}
	date.day = (uint8_t)(days + 1);
	return date;
}
