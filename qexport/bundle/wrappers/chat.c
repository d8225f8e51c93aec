/* Holds a conversation with a qexport bundle, through Qualcomm's Genie runtime.
 *
 *     cc chat.c -o chat -L"$GENIE" -lGenie -Wl,-rpath,"$GENIE"
 *     ./chat BUNDLE
 *
 * GENIE is the folder that has libGenie.so. Each line of the input is one turn, and the line /reset
 * starts a new conversation. Ctrl-C cancels an answer, and at other times ends the program.
 */
#define _POSIX_C_SOURCE 200809L
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* All that an app needs of Genie. A negative status is an error, and a positive one a warning. */
typedef void *Handle;
typedef void (*OnText)(const char *piece, int part, const void *user);
typedef void (*Allocate)(size_t size, void **memory);
int GenieDialogConfig_createFromJson(const char *json, Handle *config);
int GenieDialogConfig_free(Handle config);
int GenieDialog_create(Handle config, Handle *dialog);
int GenieDialog_query(Handle dialog, const char *text, int part, OnText on_text, const void *user);
int GenieDialog_signal(Handle dialog, int action);
int GenieDialog_getValue(Handle dialog, int key, Allocate allocate, int *type, void *value);
int GenieDialog_getTokenizer(Handle dialog, Handle *tokenizer);
int GenieTokenizer_encode(Handle tokenizer, const char *text, Allocate, void **ids, uint32_t *count);
int GenieDialog_reset(Handle dialog);
int GenieDialog_free(Handle dialog);
enum { WHOLE_PROMPT = 0, OCCUPANCY = 0, ABORT = 1 };

static const char PLACEHOLDER[] = "{prompt}";
static volatile sig_atomic_t is_cancelled;

static void require(int holds, const char *message) {
    if (!holds) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

/* Returns NULL if there is no such file. */
static char *read_file(const char *name) {
    FILE *file = fopen(name, "rb");
    if (!file) return NULL;
    char *text = NULL;
    size_t size = 0;
    require(getdelim(&text, &size, '\0', file) > 0, "A file of the bundle is empty.");
    fclose(file);
    return text;
}

/* Genie applies no chat template. The user's text goes where the turn's last placeholder is. */
static char *wrapped(const char *turn, const char *text) {
    const char *place = NULL;
    for (const char *at = turn; (at = strstr(at, PLACEHOLDER)); at++) place = at;
    require(place != NULL, "A turn's file has no placeholder.");
    size_t size = strlen(turn) + strlen(text);
    char *prompt = malloc(size);
    require(prompt != NULL, "Out of memory.");
    snprintf(prompt, size, "%.*s%s%s", (int)(place - turn), turn, text, place + strlen(PLACEHOLDER));
    return prompt;
}

static void allocate(size_t size, void **memory) { *memory = malloc(size); }

/* Counts the prompt's tokens, with the conversation so far and the token that closes it. */
static long count_tokens(Handle dialog, const char *prompt) {
    Handle tokenizer;
    void *ids = NULL;
    uint64_t held[2] = {0};
    uint32_t count;
    int type;
    require(GenieDialog_getValue(dialog, OCCUPANCY, allocate, &type, held) == 0 &&
                GenieDialog_getTokenizer(dialog, &tokenizer) == 0 &&
                GenieTokenizer_encode(tokenizer, prompt, allocate, &ids, &count) == 0,
            "Genie cannot count the tokens.");
    free(ids);
    return (uint32_t)held[0] + ((uint32_t)held[0] > 0) + count;
}

typedef struct {
    Handle dialog;
    const char *stop_tokens; /* one on each line. Under a grammar, Genie prints the one it stops at. */
    int is_start, has_stopped;
} Answer;

static int is_listed(const char *piece, const char *lines) {
    for (const char *at = lines; at && (at = strstr(at, piece)); at++)
        if ((at == lines || at[-1] == '\n') && at[strlen(piece)] == '\n') return 1;
    return 0;
}

static void print_piece(const char *piece, int part, const void *user) {
    Answer *answer = (Answer *)user;
    (void)part;
    if (answer->has_stopped || !piece || !*piece) return;
    if (!is_listed(piece, answer->stop_tokens)) fputs(piece + (answer->is_start && *piece == ' '), stdout);
    fflush(stdout);
    answer->is_start = 0;
    if ((answer->has_stopped = is_cancelled)) GenieDialog_signal(answer->dialog, ABORT);
}

static void cancel(int number) { is_cancelled = number; }

/* Prints the answer, and returns whether the conversation has room to go on. */
static int ask(Handle dialog, const char *prompt, const char *stop_tokens) {
    Answer answer = {dialog, stop_tokens, 1, 0};
    is_cancelled = 0;
    signal(SIGINT, cancel);
    int status = GenieDialog_query(dialog, prompt, WHOLE_PROMPT, print_piece, &answer);
    signal(SIGINT, SIG_DFL);
    putchar('\n');
    fflush(stdout);
    return status == 0 || answer.has_stopped;
}

int main(int argc, char **argv) {
    require(argc == 2, "Usage: chat BUNDLE");
    /* The config's paths are relative to the bundle. */
    require(chdir(argv[1]) == 0, "Cannot open that folder.");
    char *json = read_file("genie_config.json");
    char *first_turn = read_file("first_turn.txt"), *later_turn = read_file("later_turn.txt");
    char *stop_tokens = read_file("stop_tokens.txt"), *limit = read_file("longest_prompt.txt");
    require(json && first_turn, "That folder is not a bundle.");

    Handle config, dialog;
    require(GenieDialogConfig_createFromJson(json, &config) == 0, "Genie refuses the config.");
    require(GenieDialog_create(config, &dialog) == 0,
            "Genie cannot load the model. Check the chip and the QAIRT version in README.md.");

    char *line = NULL;
    size_t size = 0;
    int is_first = 1;
    while (getline(&line, &size, stdin) > 0) {
        line[strcspn(line, "\r\n")] = '\0';
        char *prompt = wrapped(is_first ? first_turn : later_turn, line);
        if (strcmp(line, "/reset") == 0) {
            is_first = 1;
        } else if (limit && count_tokens(dialog, prompt) > atol(limit)) {
            fputs("With the turns before it, the prompt is too long. Shorten it, or /reset.\n", stderr);
        } else if (ask(dialog, prompt, stop_tokens)) {
            is_first = !later_turn; /* some templates take a single turn */
        } else {
            fputs("The context is full, so the conversation starts anew.\n", stderr);
            is_first = 1;
        }
        if (is_first) require(GenieDialog_reset(dialog) == 0, "Genie cannot reset the dialog.");
        free(prompt);
    }
    GenieDialog_free(dialog);
    GenieDialogConfig_free(config);
    free(line), free(json), free(first_turn), free(later_turn), free(stop_tokens), free(limit);
    return 0;
}
