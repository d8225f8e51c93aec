/* Connects GenieChat.kt to Genie. Build it as libgenie_jni.so, linked with the SDK's libGenie.so. */
#include <jni.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
typedef void (*OnVector)(const uint32_t *sizes, uint32_t rank, const float *values, const void *user);
int GenieEmbeddingConfig_createFromJson(const char *json, Handle *config);
int GenieEmbeddingConfig_free(Handle config);
int GenieEmbedding_create(Handle config, Handle *embedder);
int GenieEmbedding_generate(Handle embedder, const char *text, OnVector on_vector, const void *user);
int GenieEmbedding_free(Handle embedder);
enum { WHOLE_PROMPT = 0, OCCUPANCY = 0, ABORT = 1 };

#define NATIVE(type, name, ...) \
    JNIEXPORT type JNICALL Java_qexport_Genie_##name(JNIEnv *env, jclass owner, __VA_ARGS__)
#define CANNOT_LOAD "Genie cannot load the model. Check the chip and the QAIRT version in README.md"
#define HANDLE(number) ((Handle)(intptr_t)(number))

static int succeeds(JNIEnv *env, int status, const char *failure) {
    if (status < 0 && !(*env)->ExceptionCheck(env)) {
        char message[200];
        snprintf(message, sizeof message, "%s (status %d).", failure, status);
        (*env)->ThrowNew(env, (*env)->FindClass(env, "java/lang/IllegalStateException"), message);
    }
    return status >= 0;
}

/* The caller frees the result. */
static char *terminated(JNIEnv *env, jbyteArray bytes) {
    jsize size = (*env)->GetArrayLength(env, bytes);
    char *text = calloc((size_t)size + 1, 1);
    if (!text) (*env)->FatalError(env, "Out of memory.");
    (*env)->GetByteArrayRegion(env, bytes, 0, size, (jbyte *)text);
    return text;
}

static void allocate(size_t size, void **memory) { *memory = malloc(size); }

NATIVE(jlong, openDialog, jbyteArray settings) {
    char *json = terminated(env, settings);
    Handle config, dialog = NULL;
    if (succeeds(env, GenieDialogConfig_createFromJson(json, &config), "Genie refuses the config")) {
        succeeds(env, GenieDialog_create(config, &dialog), CANNOT_LOAD);
        GenieDialogConfig_free(config);
    }
    free(json);
    return (jlong)(intptr_t)dialog;
}

/* Counts the prompt's tokens, with the conversation so far and the token that closes it. */
NATIVE(jint, countTokens, jlong dialog, jbyteArray prompt) {
    char *text = terminated(env, prompt);
    Handle tokenizer;
    void *ids = NULL;
    uint64_t held[2] = {0};
    uint32_t count = 0;
    int type, status = GenieDialog_getValue(HANDLE(dialog), OCCUPANCY, allocate, &type, held);
    if (status >= 0) status = GenieDialog_getTokenizer(HANDLE(dialog), &tokenizer);
    if (status >= 0) status = GenieTokenizer_encode(tokenizer, text, allocate, &ids, &count);
    succeeds(env, status, "Genie cannot count the tokens");
    free(ids), free(text);
    return (jint)((uint32_t)held[0] + ((uint32_t)held[0] > 0) + count);
}

typedef struct {
    JNIEnv *env;
    Handle dialog;
    jobject receiver;
    jmethodID take;
    int has_stopped;
} Query;

/* Genie calls this on the thread that asked. */
static void on_text(const char *piece, int part, const void *user) {
    Query *query = (Query *)user;
    JNIEnv *env = query->env;
    if (query->has_stopped || !piece || !*piece) return;
    jbyteArray bytes = (*env)->NewByteArray(env, (jsize)strlen(piece));
    if (bytes) (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)strlen(piece), (const jbyte *)piece);
    int goes_on = bytes && (*env)->CallBooleanMethod(env, query->receiver, query->take, bytes);
    query->has_stopped = (*env)->ExceptionCheck(env) || !goes_on;
    (*env)->DeleteLocalRef(env, bytes);
    if (query->has_stopped) GenieDialog_signal(query->dialog, ABORT);
}

NATIVE(jint, query, jlong dialog, jbyteArray prompt, jobject receiver) {
    jmethodID take = (*env)->GetMethodID(env, (*env)->GetObjectClass(env, receiver), "take", "([B)Z");
    if (!take) return -1;
    char *text = terminated(env, prompt);
    Query query = {env, HANDLE(dialog), receiver, take, 0};
    int status = GenieDialog_query(query.dialog, text, WHOLE_PROMPT, on_text, &query);
    succeeds(env, status, "Genie cannot answer");
    free(text);
    return status ? status : query.has_stopped;
}

NATIVE(void, reset, jlong dialog) {
    succeeds(env, GenieDialog_reset(HANDLE(dialog)), "Genie cannot reset the dialog");
}

NATIVE(void, closeDialog, jlong dialog) { GenieDialog_free(HANDLE(dialog)); }

NATIVE(jlong, openEmbedder, jbyteArray settings) {
    char *json = terminated(env, settings);
    Handle config, embedder = NULL;
    if (succeeds(env, GenieEmbeddingConfig_createFromJson(json, &config), "Genie refuses the config")) {
        succeeds(env, GenieEmbedding_create(config, &embedder), CANNOT_LOAD);
        GenieEmbeddingConfig_free(config);
    }
    free(json);
    return (jlong)(intptr_t)embedder;
}

typedef struct {
    JNIEnv *env;
    jfloatArray values;
} Vector;

static void on_vector(const uint32_t *sizes, uint32_t rank, const float *values, const void *user) {
    Vector *vector = (Vector *)user;
    JNIEnv *env = vector->env;
    vector->values = (*env)->NewFloatArray(env, (jsize)sizes[rank - 1]);
    if (vector->values) (*env)->SetFloatArrayRegion(env, vector->values, 0, (jsize)sizes[rank - 1], values);
}

NATIVE(jfloatArray, embed, jlong embedder, jbyteArray bytes) {
    char *text = terminated(env, bytes);
    Vector vector = {env, NULL};
    succeeds(env, GenieEmbedding_generate(HANDLE(embedder), text, on_vector, &vector), "Genie cannot embed");
    free(text);
    return vector.values;
}

NATIVE(void, closeEmbedder, jlong embedder) { GenieEmbedding_free(HANDLE(embedder)); }
