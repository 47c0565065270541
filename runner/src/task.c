/* Work on another thread, and interrupting it. */
#include "program.h"

bool pm_is_ready(pumice_program *p, pumice_error *error)
{
    if (!p)
        return FAIL(error, PUMICE_INPUT_ERROR, "The program is NULL.");
    if (p->task.started)
        return FAIL(error, PUMICE_INPUT_ERROR, "The program is busy with a call that was started. Call pumice_wait.");
    return pm_check_device(&p->gpu, error);
}

static void perform(void *program)
{
    pumice_program *p = program;
    task *t = &p->task;
    void (*done)(void *) = t->done, *context = t->context;
    t->work(p, &t->asked, pm_enter(&t->error, NULL));
    t->running = false;
    if (done)
        done(context); /* Last, since it may free the program. */
}

bool pm_start_task(pumice_program *p, pumice_error *error)
{
    task *t = &p->task;
    t->started = t->running = true;
    pm_lock();
    bool started = (t->thread = pm_start_thread(perform, p)) != NULL;
    pm_unlock();
    if (!started)
        t->started = t->running = false;
    return started || FAIL(error, PUMICE_DEVICE_ERROR, "The host cannot start a thread. Use pumice_call.");
}

int pumice_is_running(const pumice_program *p) { return p && p->task.running; }

pumice_status pumice_wait(pumice_program *p, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    pm_lock();
    thread *working = p ? p->task.thread : NULL;
    if (working)
        p->task.thread = NULL;
    pm_unlock();
    if (working) {
        pm_join_thread(working);
        *error = p->task.error;
        p->task.started = false;
    } else {
        pm_report(error, PUMICE_INPUT_ERROR, "There is no call to wait for. Each pumice_start has one pumice_wait.");
    }
    return error->status;
}

void pumice_interrupt(pumice_program *p)
{
    if (p)
        p->interrupted = true;
}

bool pm_uninterrupted(pumice_program *p, pumice_error *error)
{
    return !p->interrupted || FAIL(error, PUMICE_INTERRUPTED, "The call was interrupted.");
}
