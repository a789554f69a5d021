// The disk cache, with a kernel so small that compiling it takes no time.
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "autotune/numbers.h"
#include "runtime/file.h"
#include "tests/support/harness.h"

static const fg_problem PROBLEM = {
    .size = sizeof(fg_problem), .dtype = FG_DTYPE_BF16, .head_dim = 64, .arch = "sm_90a"};
static char *templates, *cache;

typedef struct listing {
    int good, damaged;
    char path[PATH_MAX];
} listing;

static int begin(void **state) {
    templates = make_folder(), cache = make_folder();
    write_file(templates, "sm90/forward.cu",
               "//% include 'part.cuh'\nextern \"C\" __global__ void fg_forward() {}\n");
    write_file(templates, "part.cuh", "// one\n");
    return setenv("FLASHGEN_TEMPLATE_DIR", templates, 1) || setenv("FLASHGEN_CACHE_DIR", cache, 1);
}

static int end(void **state) {
    remove_folder(templates), remove_folder(cache);
    return 0;
}

// Asks a new engine, as another process would.
static bool is_hit(const fg_problem *problem) {
    fg_engine *engine;
    fg_kernel_report report = {.size = sizeof report};
    assert_ok(fg_engine_create(NULL, &engine));
    assert_ok(fg_compile(engine, problem, &report));
    const bool hit = report.cached;
    assert_ok(fg_compile(engine, problem, &report));
    assert_true(report.cached); // in memory, whatever became of the disk
    fg_engine_destroy(engine);
    return hit;
}

static void note(void *user, const char *path, uint64_t bytes, const fg_kernel_report *kernel) {
    listing *l = user;
    ++*(kernel ? &l->good : &l->damaged);
    snprintf(l->path, sizeof l->path, "%s", path);
}

static listing list(void) {
    listing l = {0};
    fg_engine *engine;
    assert_ok(fg_engine_create(NULL, &engine));
    assert_ok(fg_cache_list(engine, note, &l));
    fg_engine_destroy(engine);
    return l;
}

static int count_files(void) {
    int count = -2;
    DIR *dir = opendir(cache);
    while (dir && readdir(dir)) count++;
    if (dir) closedir(dir);
    return count;
}

static void whatever_shapes_the_kernel_is_in_the_key(void **state) {
    assert_false(is_hit(&PROBLEM));
    assert_true(is_hit(&PROBLEM));
    fg_problem other = PROBLEM;
    other.len_k = 3000, other.batch = 3, other.heads = 5;
    assert_true(is_hit(&other));
    other.tiling = "stages=3"; // which this template leaves to the launch descriptor
    assert_false(is_hit(&other));
    write_file(templates, "part.cuh", "// two\n");
    assert_false(is_hit(&PROBLEM));
    assert_int_equal(list().good, 3);
}

static void damage_is_a_miss_and_is_repaired(void **state) {
    assert_false(is_hit(&PROBLEM));
    const listing entry = list();
    size_t size;
    char *bytes = fg_file_read(entry.path, 1 << 20, &size);
    uint64_t seed = 1;
    for (int i = 0; i < 24; i++) {
        const size_t at = i < 2 ? 0 : (size_t)fg_random_below(&seed, i < 8 ? 32 : (int64_t)size);
        bytes[at] = (char)(bytes[at] ^ (i % 2));
        assert_true(fg_file_publish(entry.path, bytes, i % 2 ? size : at));
        bytes[at] = (char)(bytes[at] ^ (i % 2));
        assert_int_equal(list().damaged, 1);
        assert_false(is_hit(&PROBLEM));
        assert_true(is_hit(&PROBLEM));
    }
    free(bytes);
    assert_int_equal(unlink(entry.path) || mkfifo(entry.path, S_IRWXU), 0);
    assert_false(is_hit(&PROBLEM));
    assert_true(is_hit(&PROBLEM));
}

static void an_entry_under_another_name_is_a_miss(void **state) {
    assert_false(is_hit(&PROBLEM));
    const listing first = list();
    assert_int_equal(unlink(first.path), 0);
    fg_problem other = PROBLEM;
    other.head_dim = 128;
    assert_false(is_hit(&other));
    assert_int_equal(rename(list().path, first.path), 0);
    assert_false(is_hit(&PROBLEM));
}

static void a_failed_compile_caches_nothing(void **state) {
    write_file(templates, "part.cuh", "nonsense\n");
    fg_engine *engine;
    assert_ok(fg_engine_create(NULL, &engine));
    assert_refused(fg_compile(engine, &PROBLEM, NULL), FG_ERROR_COMPILE, "part.cuh(1): error");
    fg_engine_destroy(engine);
    assert_int_equal(count_files(), 0);
}

static void an_unusable_folder_means_memory_only(void **state) {
    char path[PATH_MAX];
    write_file(cache, "file", "");
    snprintf(path, sizeof path, "%s/file/below", cache);
    setenv("FLASHGEN_CACHE_DIR", path, 1);
    assert_false(is_hit(&PROBLEM));
    assert_false(is_hit(&PROBLEM));
}

static void assert_cache_dir(const fg_engine_options *options, const char *expected) {
    fg_engine *engine;
    assert_ok(fg_engine_create(options, &engine));
    assert_string_equal(fg_cache_dir(engine) ? fg_cache_dir(engine) : "none", expected);
    fg_engine_destroy(engine);
}

static void the_folder_follows_the_settings_in_order(void **state) {
    setenv("XDG_CACHE_HOME", "/xdg", 1), setenv("HOME", "/home/u", 1);
    assert_cache_dir(
        &(fg_engine_options){sizeof(fg_engine_options), .no_disk_cache = 1, .cache_dir = "/given"},
        "none");
    assert_cache_dir(&(fg_engine_options){sizeof(fg_engine_options), .cache_dir = "/given"},
                     "/given");
    assert_cache_dir(NULL, cache);
    setenv("FLASHGEN_CACHE_DIR", "", 1);
    assert_cache_dir(NULL, "/xdg/flashgen");
    setenv("XDG_CACHE_HOME", "relative", 1);
    assert_cache_dir(NULL, "/home/u/.cache/flashgen");
    unsetenv("HOME");
    assert_cache_dir(NULL, "none");
    assert_false(is_hit(&PROBLEM));
}

static void clearing_removes_only_entries(void **state) {
    assert_false(is_hit(&PROBLEM));
    write_file(cache, "mine.fgpack", "a pack of the user's");
    write_file(cache, "0123456789abcdef0123456789abcdef.fgpack.a1B2c3", "left by a killed process");
    fg_engine *engine;
    uint64_t removed;
    assert_ok(fg_engine_create(NULL, &engine));
    assert_ok(fg_cache_clear(engine, &removed));
    fg_engine_destroy(engine);
    assert_int_equal(removed, 2);
    assert_int_equal(count_files(), 1);
}

static void racing_processes_leave_one_good_entry(void **state) {
    for (int round = 0; round < 5; round++) {
        int gate[2];
        assert_int_equal(pipe(gate), 0);
        for (int i = 0; i < 8; i++) {
            if (fork() != 0) continue;
            fg_engine *engine;
            char byte;
            close(gate[1]);
            _exit(read(gate[0], &byte, 1) || fg_engine_create(NULL, &engine) ||
                  fg_compile(engine, &PROBLEM, NULL));
        }
        close(gate[0]), close(gate[1]);
        for (int status; wait(&status) > 0;) assert_int_equal(status, 0);
        assert_true(is_hit(&PROBLEM));
        assert_int_equal(count_files(), 1);
        assert_int_equal(unlink(list().path), 0);
    }
}

int main(void) {
#define TEST(function) cmocka_unit_test_setup_teardown(function, begin, end)
    const struct CMUnitTest tests[] = {
        TEST(whatever_shapes_the_kernel_is_in_the_key),
        TEST(damage_is_a_miss_and_is_repaired),
        TEST(an_entry_under_another_name_is_a_miss),
        TEST(a_failed_compile_caches_nothing),
        TEST(an_unusable_folder_means_memory_only),
        TEST(the_folder_follows_the_settings_in_order),
        TEST(clearing_removes_only_entries),
        TEST(racing_processes_leave_one_good_entry),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
