/* Entry points of torch's own OpenMP runtime: a second pool would spin against torch's. */
static void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
static int (*thread_number)(void), (*team_size)(void);

void use_openmp(void *parallel_, void *thread_number_, void *team_size_) {
    thread_number = thread_number_, team_size = team_size_, parallel = parallel_;
}
