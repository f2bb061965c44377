#include "io/throttle.h"

#include "base/clock.h"

static void on_refill(struct loop_timer *timer)
{
	struct throttle *throttle = CONTAINER_OF(timer, struct throttle, timer);

	loop_defer(throttle->loop, throttle->resume);
}

static void set_buckets(struct throttle *throttle, const struct vmm_rate_limiter *config)
{
	uint64_t now = clock_now();

	token_bucket_configure(&throttle->bytes, &config->bandwidth, now);
	token_bucket_configure(&throttle->operations, &config->ops, now);
}

static void on_change(struct loop_task *task)
{
	struct throttle *throttle = CONTAINER_OF(task, struct throttle, change_task);

	pthread_mutex_lock(&throttle->lock);
	set_buckets(throttle, &throttle->wanted);
	pthread_mutex_unlock(&throttle->lock);
	loop_disarm(throttle->loop, &throttle->timer);
	loop_defer(throttle->loop, throttle->resume);
}

void throttle_init(struct throttle *throttle, struct loop *loop, const struct vmm_rate_limiter *config,
		   struct loop_task *resume)
{
	*throttle = (struct throttle){
		.loop = loop,
		.timer.expired = on_refill,
		.resume = resume,
		.change_task.run = on_change,
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	set_buckets(throttle, config);
}

void throttle_configure(struct throttle *throttle, const struct vmm_rate_limiter *config)
{
	pthread_mutex_lock(&throttle->lock);
	throttle->wanted = *config;
	pthread_mutex_unlock(&throttle->lock);
	loop_post(throttle->loop, &throttle->change_task);
}

bool throttle_allows(struct throttle *throttle)
{
	uint64_t now, wait;

	if (!token_bucket_enabled(&throttle->bytes.config) && !token_bucket_enabled(&throttle->operations.config))
		return true;
	now = clock_now();
	wait = max_u64(token_bucket_wait(&throttle->bytes, now), token_bucket_wait(&throttle->operations, now));
	if (wait)
		loop_arm(throttle->loop, &throttle->timer, now + wait);
	return !wait;
}

void throttle_charge(struct throttle *throttle, uint64_t bytes)
{
	token_bucket_charge(&throttle->bytes, bytes);
	token_bucket_charge(&throttle->operations, 1);
}
