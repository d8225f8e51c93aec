/* Embeds texts with a qexport bundle, through Qualcomm's Genie runtime.
 *
 *     cc embed.c -o embed -L"$GENIE" -lGenie -Wl,-rpath,"$GENIE"
 *     ./embed BUNDLE text|query|passage
 *
 * GENIE is the folder that has libGenie.so. For each line of the input, it prints a JSON list.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void *Handle;
typedef void (*OnVector)(const uint32_t *sizes, uint32_t rank, const float *values, const void *user);
int GenieEmbeddingConfig_createFromJson(const char *json, Handle *config);
int GenieEmbeddingConfig_free(Handle config);
int GenieEmbedding_create(Handle config, Handle *embedder);
int GenieEmbedding_generate(Handle embedder, const char *text, OnVector on_vector, const void *user);
int GenieEmbedding_free(Handle embedder);

static void require(int holds, const char *message) {
    if (!holds) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static char *read_file(const char *name) {
    FILE *file = fopen(name, "rb");
    require(file != NULL, "That is not an embedding model's bundle, or not a kind of text.");
    char *text = NULL;
    size_t size = 0;
    if (getdelim(&text, &size, '\0', file) < 0) free(text), text = strdup("");
    fclose(file);
    return text;
}

static void print_vector(const uint32_t *sizes, uint32_t rank, const float *values, const void *user) {
    (void)user;
    for (uint32_t n = 0; n < sizes[rank - 1]; n++) printf("%s%g", n ? ", " : "[", values[n]);
    puts("]");
    fflush(stdout);
}

int main(int argc, char **argv) {
    require(argc == 3, "Usage: embed BUNDLE text|query|passage");
    /* The config's paths are relative to the bundle. */
    require(chdir(argv[1]) == 0, "Cannot open that folder.");
    char name[32];
    snprintf(name, sizeof name, "%s_prefix.txt", argv[2]);
    char *prefix = read_file(name), *json = read_file("genie_config.json"), *line = NULL;

    Handle config, embedder;
    require(GenieEmbeddingConfig_createFromJson(json, &config) == 0, "Genie refuses the config.");
    require(GenieEmbedding_create(config, &embedder) == 0,
            "Genie cannot load the model. Check the chip and the QAIRT version in README.md.");
    for (size_t size = 0; getline(&line, &size, stdin) > 0;) {
        line[strcspn(line, "\r\n")] = '\0';
        require(*line, "A text is empty.");
        char *text = malloc(strlen(prefix) + strlen(line) + 1);
        require(text != NULL, "Out of memory.");
        strcat(strcpy(text, prefix), line);
        require(GenieEmbedding_generate(embedder, text, print_vector, NULL) == 0, "Genie cannot embed.");
        free(text);
    }
    GenieEmbedding_free(embedder);
    GenieEmbeddingConfig_free(config);
    free(line), free(json), free(prefix);
    return 0;
}
