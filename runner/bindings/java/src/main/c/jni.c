/* The native methods of org.pumice.Native. Whatever makes a Java object gives NULL once an exception is pending. */
#include <jni.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "pumice.h"

#define NATIVE(result, name, ...) \
    JNIEXPORT result JNICALL Java_org_pumice_Native_##name(JNIEnv *env, jclass native, __VA_ARGS__)
#define STRING "Ljava/lang/String;"
#define BUFFER "Ljava/nio/ByteBuffer;"

static pumice_program *program_of(jlong handle) { return (pumice_program *)(intptr_t)handle; }

static bool is_sound(JNIEnv *env) { return !(*env)->ExceptionCheck(env); }

/* Calls one of Native's own methods. */
static jobject ask(JNIEnv *env, jclass native, const char *name, const char *signature, ...)
{
    jmethodID method = is_sound(env) ? (*env)->GetStaticMethodID(env, native, name, signature) : NULL;
    va_list arguments;
    va_start(arguments, signature);
    jobject result = method ? (*env)->CallStaticObjectMethodV(env, native, method, arguments) : NULL;
    va_end(arguments);
    return is_sound(env) ? result : NULL;
}

static jstring new_string(JNIEnv *env, jclass native, const char *text)
{
    jbyteArray bytes = text && is_sound(env) ? (*env)->NewByteArray(env, (jsize)strlen(text)) : NULL;
    if (!bytes)
        return NULL;
    (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)strlen(text), (const jbyte *)text);
    return ask(env, native, "text", "([B)" STRING, bytes);
}

static jlongArray new_shape(JNIEnv *env, const pumice_tensor *tensor)
{
    jlongArray shape = is_sound(env) ? (*env)->NewLongArray(env, tensor->rank) : NULL;
    if (shape)
        (*env)->SetLongArrayRegion(env, shape, 0, tensor->rank, (const jlong *)tensor->shape);
    return shape;
}

static void fail(JNIEnv *env, jclass native, pumice_status status, const char *message)
{
    jstring text = new_string(env, native, message);
    jobject exception = ask(env, native, "exception", "(I" STRING ")Ljava/lang/Throwable;", (jint)status, text);
    if (exception)
        (*env)->Throw(env, exception);
}

static bool check(JNIEnv *env, jclass native, const pumice_error *error)
{
    if (error->status != PUMICE_OK)
        fail(env, native, error->status, error->message);
    return is_sound(env);
}

static void *allocate(JNIEnv *env, jclass native, size_t count, size_t size)
{
    void *memory = is_sound(env) ? calloc(count + 1, size) : NULL;
    if (!memory)
        fail(env, native, PUMICE_DEVICE_ERROR, "The host is out of memory.");
    return memory;
}

/* A copy, to be freed. */
static char *text_of(JNIEnv *env, jclass native, jbyteArray bytes)
{
    jsize size = bytes && is_sound(env) ? (*env)->GetArrayLength(env, bytes) : 0;
    char *text = size ? allocate(env, native, (size_t)size, 1) : NULL;
    if (text)
        (*env)->GetByteArrayRegion(env, bytes, 0, size, (jbyte *)text);
    return text;
}

NATIVE(jlong, load, jbyteArray path, jobject memory, jint descriptor, jlong offset, jlong size, jbyteArray device,
       jbyteArray cache)
{
    char *texts[] = {text_of(env, native, path), text_of(env, native, device), text_of(env, native, cache)};
    pumice_options options = {texts[1], texts[2]};
    pumice_program *program = NULL;
    pumice_error error = {0};
    if (is_sound(env) && path) {
        pumice_load(texts[0], &options, &program, &error);
    } else if (is_sound(env) && memory) {
        size_t bytes = (size_t)(*env)->GetDirectBufferCapacity(env, memory);
        pumice_load_memory(bytes ? (*env)->GetDirectBufferAddress(env, memory) : "", bytes, &options, &program, &error);
    } else if (is_sound(env)) {
        pumice_load_fd(descriptor, (uint64_t)offset, (uint64_t)size, &options, &program, &error);
    }
    for (int i = 0; i < 3; i++)
        free(texts[i]);
    check(env, native, &error);
    return (jlong)(intptr_t)program;
}

NATIVE(void, free, jlong program) { (void)env, (void)native, pumice_free(program_of(program)); }

NATIVE(void, interrupt, jlong program) { (void)env, (void)native, pumice_interrupt(program_of(program)); }

/* The array keeps the buffer alive. */
static void bind_buffer(JNIEnv *env, jobjectArray buffers, jsize index, void **data, size_t *capacity)
{
    jobject buffer = (*env)->GetObjectArrayElement(env, buffers, index);
    *data = buffer ? (*env)->GetDirectBufferAddress(env, buffer) : NULL;
    *capacity = buffer ? (size_t)(*env)->GetDirectBufferCapacity(env, buffer) : 0;
    (*env)->DeleteLocalRef(env, buffer);
}

static void bind_input(JNIEnv *env, jintArray dtypes, jobjectArray shapes, jobjectArray data, jsize index,
                       pumice_tensor *input)
{
    jint dtype;
    size_t size;
    jlongArray shape = (*env)->GetObjectArrayElement(env, shapes, index);
    (*env)->GetIntArrayRegion(env, dtypes, index, 1, &dtype);
    input->dtype = (pumice_dtype)dtype;
    input->rank = (*env)->GetArrayLength(env, shape);
    (*env)->GetLongArrayRegion(env, shape, 0, input->rank, (jlong *)input->shape);
    (*env)->DeleteLocalRef(env, shape);
    bind_buffer(env, data, index, &input->data, &size);
}

static jobject new_result(JNIEnv *env, jclass native, const pumice_tensor *output, jobject place)
{
    jlong bytes = (jlong)pumice_dtype_size(output->dtype);
    for (int dim = 0; dim < output->rank; dim++)
        bytes *= output->shape[dim];
    bool is_lent = !place && bytes && bytes <= INT32_MAX; /* Java refuses a larger one. */
    jobject lent = is_lent ? (*env)->NewDirectByteBuffer(env, output->data, bytes) : NULL;
    return ask(env, native, "tensor", "(I[J" BUFFER BUFFER ")Lorg/pumice/Tensor;", (jint)output->dtype,
               new_shape(env, output), place, lent);
}

static jobjectArray new_results(JNIEnv *env, jclass native, const pumice_binding *outputs, jobjectArray places)
{
    jsize count = (*env)->GetArrayLength(env, places);
    jobjectArray results = ask(env, native, "tensors", "(I)[Lorg/pumice/Tensor;", count);
    for (jsize i = 0; i < count && is_sound(env) && !(*env)->PushLocalFrame(env, 8); i++) {
        jobject result = new_result(env, native, &outputs[i].tensor, (*env)->GetObjectArrayElement(env, places, i));
        if (result)
            (*env)->SetObjectArrayElement(env, results, i, result);
        (*env)->PopLocalFrame(env, NULL);
    }
    return results;
}

NATIVE(jobjectArray, call, jlong program, jbyteArray method, jintArray dtypes, jobjectArray shapes, jobjectArray data,
       jobjectArray places)
{
    jsize inputs = (*env)->GetArrayLength(env, data), outputs = (*env)->GetArrayLength(env, places);
    char *name = text_of(env, native, method);
    pumice_binding *bindings = allocate(env, native, (size_t)inputs + (size_t)outputs, sizeof *bindings);
    jobjectArray results = NULL;
    if (bindings) {
        pumice_binding *given = bindings + inputs;
        pumice_error error;
        for (jsize i = 0; i < inputs; i++)
            bind_input(env, dtypes, shapes, data, i, &bindings[i].tensor);
        for (jsize i = 0; i < outputs; i++)
            bind_buffer(env, places, i, &given[i].tensor.data, &given[i].capacity);
        pumice_call(program_of(program), name, bindings, (size_t)inputs, given, (size_t)outputs, &error);
        results = check(env, native, &error) ? new_results(env, native, given, places) : NULL;
    }
    free(bindings);
    free(name);
    return results;
}

NATIVE(void, reset, jlong program)
{
    pumice_error error;
    pumice_reset(program_of(program), &error);
    check(env, native, &error);
}

static void move_state(JNIEnv *env, jclass native, jlong program, jbyteArray path,
                       pumice_status (*move)(pumice_program *, const char *, pumice_error *))
{
    pumice_error error = {0};
    char *text = text_of(env, native, path);
    if (text)
        move(program_of(program), text, &error);
    free(text);
    check(env, native, &error);
}

NATIVE(void, saveState, jlong program, jbyteArray path) { move_state(env, native, program, path, pumice_save_state); }

NATIVE(void, loadState, jlong program, jbyteArray path) { move_state(env, native, program, path, pumice_load_state); }

NATIVE(jobject, describe, jlong program, jbyteArray method, jboolean is_output, jint index)
{
    pumice_tensor tensor;
    char *owner = text_of(env, native, method);
    const char *name = (is_output ? pumice_output : pumice_input)(program_of(program), owner, (size_t)index, &tensor);
    free(owner);
    jstring text = new_string(env, native, name);
    return text ? ask(env, native, "info", "(" STRING "I[J)Lorg/pumice/TensorInfo;", text, (jint)tensor.dtype,
                      new_shape(env, &tensor))
                : NULL;
}

NATIVE(jstring, methodName, jlong program, jint index)
{
    return new_string(env, native, pumice_method_name(program_of(program), (size_t)index));
}

NATIVE(jstring, deviceName, jlong program) { return new_string(env, native, pumice_device_name(program_of(program))); }

NATIVE(jstring, warning, jlong program) { return new_string(env, native, pumice_warning(program_of(program))); }
