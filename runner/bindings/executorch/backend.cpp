// Pumice as a backend of ExecuTorch's runtime. Linking or loading this registers it.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/platform/log.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pumice.h"

namespace
{

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using executorch::aten::Tensor;
using namespace executorch::runtime;
using namespace executorch::ET_RUNTIME_NAMESPACE;

// In the order of pumice_dtype.
constexpr ScalarType DTYPES[PUMICE_DTYPE_COUNT] = {
    ScalarType::Bool,   ScalarType::Byte,         ScalarType::Char,         ScalarType::Short,    ScalarType::Int,
    ScalarType::UInt32, ScalarType::Long,         ScalarType::Half,         ScalarType::BFloat16, ScalarType::Float,
    ScalarType::Double, ScalarType::ComplexFloat, ScalarType::ComplexDouble};

Error fail(Error code, const char *message)
{
    ET_LOG(Error, "Pumice: %s", message);
    return code;
}

Error fail(const pumice_error &error)
{
    switch (error.status) {
    case PUMICE_INPUT_ERROR: return fail(Error::InvalidArgument, error.message);
    case PUMICE_FILE_ERROR: return fail(Error::InvalidProgram, error.message);
    default: return fail(Error::DelegateInvalidCompatibility, error.message);
    }
}

// A compiled program on the device. The blobs of one loaded file share it, and so its weights and state.
struct Loaded {
    const void *file;
    std::string key;
    std::vector<std::string> methods; // Those in use. A method that is loaded twice gets a state of its own.
    std::unique_ptr<pumice_program, decltype(&pumice_free)> program{nullptr, pumice_free};
    std::mutex running;
};

// What a blob says. backend.py writes it.
struct Blob {
    std::string method;
    std::vector<size_t> places;    // Of the method's inputs, and then its outputs, among a call's arguments.
    std::vector<std::string> keys; // Of the pieces of a .pumice file, in the named data.
    size_t inputs = 0;
    std::shared_ptr<Loaded> loaded;

    bool read(const char *data, size_t size)
    {
        uint32_t crc = ~0u, wanted;
        if (size < 5 || data[size - 5])
            return false;
        const char *end = data + size - 4;
        for (const char *at = data; at < end; at++) {
            crc ^= static_cast<uint8_t>(*at);
            for (int bit = 0; bit < 8; bit++)
                crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        }
        memcpy(&wanted, end, 4);
        for (const char *at = data; at < end; at += strlen(at) + 1)
            keys.emplace_back(at);
        if (~crc != wanted || keys.size() < 3)
            return false;
        method = keys[0];
        for (char *at = keys[1].data(), *next;; at = next) {
            size_t place = strtoul(at, &next, 10);
            if (next == at)
                break;
            places.push_back(place);
        }
        keys.erase(keys.begin(), keys.begin() + 2);
        return true;
    }
};

// What the methods of one loaded file have in common. That is their map of named data, if it has only our keys. Any
// other may have been merged with a .ptd file's, for each method anew, but its last key is in the file's own memory.
const void *identity(const NamedDataMap &map, const Blob &blob)
{
    Result<uint32_t> count = map.get_num_keys();
    if (!count.ok() || *count <= blob.keys.size())
        return &map;
    Result<const char *> last = map.get_key(*count - 1);
    return last.ok() ? static_cast<const void *>(*last) : &map;
}

Error load(BackendInitContext &context, const Blob &blob, Loaded &loaded)
{
    auto option = [&](const char *name) {
        Result<const char *> value = context.get_runtime_spec<const char *>(name);
        return value.ok() ? *value : nullptr;
    };
    pumice_options options = {option("device"), option("pipeline_cache")};
    pumice_error error;
    std::string joined;
    for (const std::string &key : blob.keys) {
        Result<FreeableBuffer> piece = context.get_named_data_map()->get_data(key);
        if (!piece.ok())
            return fail(piece.error(), "The compiled program is missing. If it is in .ptd files, load them all.");
        if (blob.keys.size() > 1)
            joined.append(static_cast<const char *>(piece->data()), piece->size());
        if (&key == &blob.keys.back()) {
            const void *data = joined.empty() ? piece->data() : joined.data();
            pumice_program *program;
            if (pumice_load_memory(data, std::max(joined.size(), piece->size()), &options, &program, &error))
                return fail(error);
            loaded.program.reset(program);
        }
    }
    return Error::Ok;
}

bool is_row_major(const Tensor &tensor)
{
    return is_contiguous_dim_order(tensor.dim_order().data(), tensor.dim_order().size());
}

// Copies between a tensor in any order of dimensions, such as channels last, and its elements in row-major order.
void reorder(const Tensor &tensor, char *row_major, bool into_tensor)
{
    size_t size = tensor.element_size();
    for (ssize_t number = 0; number < tensor.numel(); number++, row_major += size) {
        ssize_t offset = 0;
        for (ssize_t dim = tensor.dim(), rest = number; dim--; rest /= tensor.size(dim))
            offset += rest % tensor.size(dim) * tensor.strides()[dim];
        char *element = static_cast<char *>(tensor.mutable_data_ptr()) + offset * size;
        memcpy(into_tensor ? element : row_major, into_tensor ? row_major : element, size);
    }
}

// `copy` holds the data where it cannot be used in place.
Error bind_input(EValue &value, pumice_tensor &input, std::vector<char> &copy)
{
    if (value.isInt()) {
        input.dtype = PUMICE_INT64;
        input.data = &value.payload.copyable_union.as_int;
        return Error::Ok;
    }
    if (!value.isTensor() || value.toTensor().dim() > PUMICE_MAX_RANK)
        return fail(Error::InvalidArgument, "An input is neither a tensor nor an integer.");
    const Tensor &tensor = value.toTensor();
    input.dtype = pumice_dtype(std::find(DTYPES, std::end(DTYPES), tensor.scalar_type()) - DTYPES);
    input.rank = static_cast<int>(tensor.dim());
    std::copy(tensor.sizes().begin(), tensor.sizes().end(), input.shape);
    input.data = tensor.mutable_data_ptr();
    if (input.data && !is_row_major(tensor)) {
        copy.resize(tensor.nbytes());
        reorder(tensor, copy.data(), false);
        input.data = copy.data();
    }
    return Error::Ok;
}

Error take_output(const pumice_tensor &output, Tensor &tensor)
{
    std::vector<SizesType> sizes(output.shape, output.shape + output.rank);
    if (tensor.scalar_type() != DTYPES[output.dtype] || !std::equal(sizes.begin(), sizes.end(), output.shape) ||
        resize_tensor(tensor, {sizes.data(), sizes.size()}) != Error::Ok)
        return fail(Error::InvalidArgument, "An output does not fit the tensor that was planned for it.");
    if (!tensor.nbytes() || output.data == tensor.const_data_ptr())
        return Error::Ok;
    if (!tensor.const_data_ptr())
        return fail(Error::InvalidState, "An output has no memory. Give it some with set_output_data_ptr.");
    if (is_row_major(tensor))
        memcpy(tensor.mutable_data_ptr(), output.data, tensor.nbytes());
    else
        reorder(tensor, static_cast<char *>(output.data), true);
    return Error::Ok;
}

class PumiceBackend final : public BackendInterface
{
  public:
    bool is_available() const override { return true; } // Loading a method says what a device lacks.

    Result<DelegateHandle *> init(BackendInitContext &context, FreeableBuffer *processed,
                                  ArrayRef<CompileSpec>) const override
    {
        auto blob = std::make_unique<Blob>();
        if (!blob->read(static_cast<const char *>(processed->data()), processed->size()))
            return fail(Error::InvalidProgram, "The blob is damaged. Copy the file again.");
        processed->Free();
        if (!context.get_named_data_map())
            return fail(Error::InvalidExternalData, "The compiled program is missing. Load the .ptd files too.");

        std::lock_guard<std::mutex> lock(loading_);
        const void *file = identity(*context.get_named_data_map(), *blob);
        auto shared = std::find_if(loaded_.begin(), loaded_.end(), [&](const auto &each) {
            return each->file == file && each->key == blob->keys[0] &&
                   !std::count(each->methods.begin(), each->methods.end(), blob->method);
        });
        blob->loaded = shared == loaded_.end() ? std::make_shared<Loaded>() : *shared;
        Loaded &loaded = *blob->loaded;
        if (!loaded.program) {
            if (Error error = load(context, *blob, loaded); error != Error::Ok)
                return error;
            loaded.file = file;
            loaded.key = blob->keys[0];
            loaded_.push_back(blob->loaded);
        }
        loaded.methods.push_back(blob->method);
        while (pumice_input(loaded.program.get(), blob->method.c_str(), blob->inputs, nullptr))
            blob->inputs++;
        return blob.release();
    }

    Error execute(BackendExecutionContext &, DelegateHandle *handle, Span<EValue *> args) const override
    {
        const Blob &blob = *static_cast<Blob *>(handle);
        size_t count = blob.places.size();
        if (count < blob.inputs ||
            std::any_of(blob.places.begin(), blob.places.end(), [&](size_t place) { return place >= args.size(); }))
            return fail(Error::InvalidProgram, "The blob does not fit the call that the file makes of it.");

        std::vector<pumice_binding> bindings(count);
        std::vector<std::vector<char>> copies(blob.inputs);
        for (size_t i = 0; i < count; i++) {
            EValue &value = *args[blob.places[i]];
            if (i < blob.inputs) {
                ET_CHECK_OK_OR_RETURN_ERROR(bind_input(value, bindings[i].tensor, copies[i]));
            } else if (!value.isTensor()) {
                return fail(Error::InvalidProgram, "An output is no tensor.");
            } else if (const Tensor &tensor = value.toTensor(); is_fixed(tensor)) {
                bindings[i].tensor.data = tensor.mutable_data_ptr();
                bindings[i].capacity = tensor.nbytes();
            }
        }

        std::lock_guard<std::mutex> lock(blob.loaded->running);
        pumice_program *program = blob.loaded->program.get();
        pumice_error error;
        if (pumice_call(program, blob.method.c_str(), bindings.data(), blob.inputs, bindings.data() + blob.inputs,
                        count - blob.inputs, &error))
            return fail(error);
        if (const char *warning = pumice_warning(program))
            ET_LOG(Error, "Pumice: %s", warning);
        for (size_t i = blob.inputs; i < count; i++)
            ET_CHECK_OK_OR_RETURN_ERROR(take_output(bindings[i].tensor, args[blob.places[i]]->toTensor()));
        return Error::Ok;
    }

    void destroy(DelegateHandle *handle) const override
    {
        std::unique_ptr<Blob> blob(static_cast<Blob *>(handle));
        if (!blob)
            return;
        std::lock_guard<std::mutex> lock(loading_);
        std::vector<std::string> &methods = blob->loaded->methods;
        methods.erase(std::find(methods.begin(), methods.end(), blob->method));
        if (methods.empty())
            loaded_.erase(std::find(loaded_.begin(), loaded_.end(), blob->loaded));
    }

  private:
    // Whether a result can be written straight into it.
    static bool is_fixed(const Tensor &tensor)
    {
        return tensor.shape_dynamism() == TensorShapeDynamism::STATIC && tensor.const_data_ptr() &&
               is_row_major(tensor);
    }

    mutable std::mutex loading_;
    mutable std::vector<std::shared_ptr<Loaded>> loaded_;
};

// It is never destroyed, since a method in static storage may outlive it.
[[maybe_unused]] const Error registered = register_backend({"PumiceBackend", new PumiceBackend});

} // namespace
