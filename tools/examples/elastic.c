// The loop of an elastic job in C. Each step adds the mean of its batches' numbers to one weight.
//
//     gradsync run -n 3 --restarts 10 elastic [STEPS]
#include <gradsync/gradsync.h>
#include <stdio.h>
#include <stdlib.h>

static gradsync_elastic* job = NULL;

static void check(gradsync_status status) {
  if (status == GRADSYNC_OK) return;
  fprintf(stderr, "%s\n", gradsync_error_message());
  if (job != NULL) gradsync_elastic_leave(job, gradsync_error_message());
  exit(1);
}

static gradsync_status compute(gradsync_reducer* reducer, double* gradient, const gradsync_turn* turn) {
  gradsync_status status = gradsync_begin(reducer, NULL);
  *gradient = (double)turn->batch;
  if (status == GRADSYNC_OK) status = gradsync_mark_ready(reducer, 0, NULL);
  return status == GRADSYNC_OK ? gradsync_finish(reducer, NULL) : status;
}

int main(int argc, char** argv) {
  const int64_t steps = argc > 1 ? atoll(argv[1]) : 1000;
  double weight = 0;
  const gradsync_buffer state = {&weight, 1, GRADSYNC_F64, GRADSYNC_HOST_MEMORY};
  const gradsync_parameter parameter = {.size = sizeof parameter, .dtype = GRADSYNC_F64};
  gradsync_reducer* reducer = NULL;
  gradsync_buffer gradient;

  check(gradsync_elastic_create(GRADSYNC_HOST, NULL, &job));
  check(gradsync_reducer_create(gradsync_elastic_group(job), &parameter, 1, NULL, &reducer));
  check(gradsync_reducer_gradient(reducer, 0, &gradient));
  check(gradsync_elastic_keep_reducer(job, reducer));
  check(gradsync_elastic_keep(job, &state, 1));

  gradsync_turn turn = {.size = sizeof turn};
  for (check(gradsync_elastic_next(job, steps, &turn)); !turn.is_over;
       check(gradsync_elastic_next(job, steps, &turn))) {
    gradsync_status status = compute(reducer, gradient.data, &turn);
    if (status == GRADSYNC_OK) status = gradsync_elastic_commit(job);
    if (status == GRADSYNC_OK) weight += *(double*)gradient.data;
    const bool is_lost = status == GRADSYNC_GROUP_ERROR || status == GRADSYNC_TIMEOUT_ERROR;
    check(is_lost ? gradsync_elastic_retry(job) : status);
  }

  if (turn.reports) printf("the weight is %.1f\n", weight);
  gradsync_reducer_destroy(reducer);
  gradsync_elastic_destroy(job);
}
