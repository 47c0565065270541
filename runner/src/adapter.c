/* Chooses a physical device, and finds out what it can do. */
#include <ctype.h>
#include <stdio.h>

#include "gpu.h"

enum { MATRIX_FEATURES_TYPE = 1000506000, MATRIX_PROPERTIES_TYPE = 1000506001, MATRIX2_FEATURES_TYPE = 1000593000 };
enum { BFLOAT16_FEATURES_TYPE = 1000141000, BFLOAT16_COMPONENT = 1000141000 };
enum { NEVER_CORE = 1000, MAX_ADAPTERS = 32, MAX_QUEUE_FAMILIES = 32, MAX_MATRIX_SHAPES = 256 };
enum { VENDOR_AMD = 0x1002, VENDOR_APPLE = 0x106B, VENDOR_QUALCOMM = 0x5143, VENDOR_INTEL = 0x8086 };
enum { VENDOR_NVIDIA = 0x10DE };

typedef struct {
    VkStructureType sType;
    void *pNext;
    uint32_t m, n, k, a, b, c, result;
    VkBool32 saturating;
    uint32_t scope;
} matrix_properties;

static bool offers(const gpu *g, const char *extension, uint32_t core)
{
    FOR (const VkExtensionProperties, each, g->extensions)
        if (!strcmp(each->extensionName, extension))
            return true;
    return g->minor_version >= core;
}

static void prepend(void *head, void *structure, int type)
{
    memcpy(structure, &(VkBaseOutStructure){(VkStructureType)type, NULL}, sizeof(VkBaseOutStructure));
    size_t next = offsetof(VkBaseOutStructure, pNext);
    memcpy((char *)structure + next, (char *)head + next, sizeof(void *));
    memcpy((char *)head + next, &structure, sizeof(void *));
}

void pm_query_features(const gpu *g, uint32_t wanted, feature_chain *chain)
{
#define TYPE(name) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name##_FEATURES
    const struct {
        uint32_t features; /* Zero for what is always enabled. */
        void *structure;
        int type;
        const char *extension;
        uint32_t core;
    } parts[] = {
        {BIT(FEATURE_STORAGE16), &chain->storage16, TYPE(16BIT_STORAGE), "", 1},
        {BIT(FEATURE_STORAGE8), &chain->storage8, TYPE(8BIT_STORAGE), "VK_KHR_8bit_storage", 2},
        {BIT(FEATURE_INT8) | BIT(FEATURE_FLOAT16), &chain->narrow, TYPE(SHADER_FLOAT16_INT8),
         "VK_KHR_shader_float16_int8", 2},
        {BIT(FEATURE_SUBGROUP_OPS), &chain->subgroup_types, TYPE(SHADER_SUBGROUP_EXTENDED_TYPES),
         "VK_KHR_shader_subgroup_extended_types", 2},
        {BIT(FEATURE_SUBGROUP_PINNING), &chain->pinning, TYPE(SUBGROUP_SIZE_CONTROL), "VK_EXT_subgroup_size_control",
         3},
        {BIT(FEATURE_FLOAT_CONTROLS) | BIT(FEATURE_FLOAT64_CONTROLS), NULL, 0, "VK_KHR_shader_float_controls", 2},
        {BIT(FEATURE_MEMORY_MODEL), &chain->memory_model, TYPE(VULKAN_MEMORY_MODEL), "VK_KHR_vulkan_memory_model", 2},
        {BIT(FEATURE_INTEGER_DOT), &chain->dot, TYPE(SHADER_INTEGER_DOT_PRODUCT), "VK_KHR_shader_integer_dot_product",
         3},
        {BIT(FEATURE_MATRIX) | BIT(FEATURE_MATRIX2), &chain->matrix, MATRIX_FEATURES_TYPE, "VK_KHR_cooperative_matrix",
         NEVER_CORE},
        {BIT(FEATURE_MATRIX2), &chain->matrix2, MATRIX2_FEATURES_TYPE, "VK_NV_cooperative_matrix2", NEVER_CORE},
        {BIT(FEATURE_MATRIX_BFLOAT16), &chain->bfloat16, BFLOAT16_FEATURES_TYPE, "VK_KHR_shader_bfloat16", NEVER_CORE},
        {BIT(FEATURE_MATRIX2), &chain->addresses, TYPE(BUFFER_DEVICE_ADDRESS), "", 2},
        {0, &chain->maintenance4, TYPE(MAINTENANCE_4), "", 3},
        {0, NULL, 0, "VK_KHR_portability_subset", NEVER_CORE},
    };
#undef TYPE
    *chain = (feature_chain){.core.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
    for (size_t i = 0; i < COUNT(parts); i++) {
        if ((parts[i].features && !(parts[i].features & wanted)) || !offers(g, parts[i].extension, parts[i].core))
            continue;
        if (parts[i].structure)
            prepend(&chain->core, parts[i].structure, parts[i].type);
        if (g->minor_version < parts[i].core)
            chain->extensions[chain->extension_count++] = parts[i].extension;
    }
    g->GetPhysicalDeviceFeatures2(g->adapter, &chain->core);
}

static bool list_matrix_shapes(gpu *g, pool *memory, pumice_error *error)
{
    typedef VkResult(VKAPI_PTR * lister)(VkPhysicalDevice, uint32_t *, matrix_properties *);
    lister list = (lister)g->address_of(g->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    static const pumice_dtype COMPONENTS[] = {PUMICE_FLOAT16, PUMICE_FLOAT32, PUMICE_FLOAT64,
                                              PUMICE_INT8,    PUMICE_INT16,   PUMICE_INT32};
    const uint32_t subgroup_scope = 3;
    uint32_t count = MAX_MATRIX_SHAPES;
    matrix_properties *found;
    TRY(TAKE(found, memory, count, error) && TAKE(g->matrix_shapes.at, memory, count, error));
    for (uint32_t i = 0; i < count; i++)
        found[i].sType = (VkStructureType)MATRIX_PROPERTIES_TYPE;
    if (!list || list(g->adapter, &count, found) < 0)
        return true;
    for (const matrix_properties *x = found; x < found + count; x++) {
        bool bfloat16 = x->a == BFLOAT16_COMPONENT;
        if (x->scope == subgroup_scope && !x->saturating && x->a == x->b && x->c == x->result &&
            (bfloat16 || x->a < COUNT(COMPONENTS)) && x->c < COUNT(COMPONENTS))
            g->matrix_shapes.at[g->matrix_shapes.count++] =
                (matrix_shape){x->m, x->n, x->k, bfloat16 ? PUMICE_BFLOAT16 : COMPONENTS[x->a], COMPONENTS[x->c]};
    }
    return true;
}

/* The same as src/pumice/vulkan/quirks.py, which gives the reasons. */
static uint32_t unreliable_features(uint32_t vendor, VkDriverId driver, uint32_t narrowest_subgroup, bool fast_dot)
{
    bool own_amd_driver = driver == VK_DRIVER_ID_AMD_PROPRIETARY || driver == VK_DRIVER_ID_AMD_OPEN_SOURCE;
    bool matrix = vendor == VENDOR_QUALCOMM || (vendor == VENDOR_INTEL && narrowest_subgroup < 16) ||
                  (own_amd_driver && !fast_dot);
    bool subgroups = vendor == VENDOR_AMD && driver == VK_DRIVER_ID_MOLTENVK;
    return (matrix ? BIT(FEATURE_MATRIX) | BIT(FEATURE_MATRIX2) : 0) | (subgroups ? BIT(FEATURE_SUBGROUP_OPS) : 0);
}

static void find_features(gpu *g)
{
    VkPhysicalDeviceProperties2 head = {.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
    VkPhysicalDeviceSubgroupProperties subgroups = {0};
    VkPhysicalDeviceMaintenance3Properties allocation = {0};
    VkPhysicalDeviceMaintenance4Properties buffers = {.maxBufferSize = UINT64_MAX};
    VkPhysicalDeviceSubgroupSizeControlProperties widths = {0};
    VkPhysicalDeviceFloatControlsProperties floats = {0};
    VkPhysicalDeviceDriverProperties driver = {0};
    VkPhysicalDeviceShaderIntegerDotProductProperties dot = {0};
    VkPhysicalDeviceShaderSMBuiltinsPropertiesNV multiprocessors = {0};
    VkPhysicalDeviceShaderCoreProperties2AMD units = {0};
#define ASK(structure, name, extension, core) \
    if (offers(g, extension, core))           \
    prepend(&head, &structure, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name)
    ASK(subgroups, SUBGROUP_PROPERTIES, "", 1);
    ASK(allocation, MAINTENANCE_3_PROPERTIES, "", 1);
    ASK(buffers, MAINTENANCE_4_PROPERTIES, "", 3);
    ASK(widths, SUBGROUP_SIZE_CONTROL_PROPERTIES, "VK_EXT_subgroup_size_control", 3);
    ASK(floats, FLOAT_CONTROLS_PROPERTIES, "VK_KHR_shader_float_controls", 2);
    ASK(driver, DRIVER_PROPERTIES, "VK_KHR_driver_properties", 2);
    ASK(dot, SHADER_INTEGER_DOT_PRODUCT_PROPERTIES, "VK_KHR_shader_integer_dot_product", 3);
    ASK(multiprocessors, SHADER_SM_BUILTINS_PROPERTIES_NV, "VK_NV_shader_sm_builtins", NEVER_CORE);
    ASK(units, SHADER_CORE_PROPERTIES_2_AMD, "VK_AMD_shader_core_properties2", NEVER_CORE);
#undef ASK
    g->GetPhysicalDeviceProperties2(g->adapter, &head);
    g->largest_buffer = MIN(allocation.maxMemoryAllocationSize, buffers.maxBufferSize);

    feature_chain has;
    pm_query_features(g, ~0u, &has);
    const uint32_t compute = VK_SHADER_STAGE_COMPUTE_BIT, vendor = g->properties.vendorID;
    const uint32_t operations = VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT |
                                VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_BALLOT_BIT |
                                VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
    bool present[FEATURE_COUNT] = {
        [FEATURE_INT8] = has.narrow.shaderInt8,
        [FEATURE_INT16] = has.core.features.shaderInt16,
        [FEATURE_INT64] = has.core.features.shaderInt64,
        [FEATURE_FLOAT16] = has.narrow.shaderFloat16,
        [FEATURE_FLOAT64] = has.core.features.shaderFloat64,
        [FEATURE_STORAGE8] = has.storage8.storageBuffer8BitAccess,
        [FEATURE_STORAGE16] = has.storage16.storageBuffer16BitAccess,
        [FEATURE_SUBGROUP_OPS] =
            (subgroups.supportedStages & compute) && (subgroups.supportedOperations & operations) == operations,
        [FEATURE_SUBGROUP_PINNING] = has.pinning.subgroupSizeControl && has.pinning.computeFullSubgroups &&
                                     (widths.requiredSubgroupSizeStages & compute),
        [FEATURE_FLOAT_CONTROLS] = floats.shaderSignedZeroInfNanPreserveFloat32,
        [FEATURE_FLOAT64_CONTROLS] = floats.shaderSignedZeroInfNanPreserveFloat64,
        [FEATURE_MEMORY_MODEL] = has.memory_model.vulkanMemoryModel,
        [FEATURE_INTEGER_DOT] = has.dot.shaderIntegerDotProduct,
        [FEATURE_MATRIX] = has.matrix.parts[0],
        [FEATURE_MATRIX_BFLOAT16] = has.bfloat16.parts[0] && has.bfloat16.parts[2],
        [FEATURE_MATRIX2] = has.addresses.bufferDeviceAddress,
    };
    for (size_t i = 0; i < COUNT(has.matrix2.parts); i++)
        present[FEATURE_MATRIX2] &= has.matrix2.parts[i] != 0;
    for (int each = 0; each < FEATURE_COUNT; each++)
        g->features |= present[each] ? BIT(each) : 0;
    g->features &= ~unreliable_features(vendor, driver.driverID, widths.minSubgroupSize,
                                        dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated);

    /* MoltenVK reports a range that it cannot pin, though Apple's GPUs always run at the widest. */
    bool varies = driver.driverID == VK_DRIVER_ID_MOLTENVK
                      ? vendor != VENDOR_APPLE
                      : widths.minSubgroupSize || vendor == VENDOR_INTEL || vendor == VENDOR_QUALCOMM;
    if (present[FEATURE_SUBGROUP_PINNING] ||
        (widths.minSubgroupSize && widths.minSubgroupSize == widths.maxSubgroupSize))
        g->subgroup_sizes = 2 * widths.maxSubgroupSize - widths.minSubgroupSize;
    else
        g->subgroup_sizes = varies ? 0 : subgroups.subgroupSize;
    g->most_subgroups = widths.maxComputeWorkgroupSubgroups ? widths.maxComputeWorkgroupSubgroups : UINT32_MAX;
    g->cores = MAX(multiprocessors.shaderSMCount, units.activeComputeUnitCount);
}

/* As in src/pumice/runtime/pieces.py: what the slowest devices of its kind do in a few tenths of a second. */
static bool size_pieces(gpu *g, pumice_error *error)
{
    const char *setting = getenv("PUMICE_SPLIT");
    setting = setting && *setting ? setting : "1";
    double split = setting[strspn(setting, "0123456789")] ? 0 : strtod(setting, NULL);
    if (split < 1)
        return FAIL(error, PUMICE_DEVICE_ERROR,
                    "PUMICE_SPLIT is '%.60s'. Set it to a positive whole number, such as 8, or unset it.", setting);
    bool strong = !g->unified || !strncmp(g->properties.deviceName, "Apple ", 6);
    g->cores = g->cores ? g->cores : !g->unified ? 16 : strong ? 8 : 4;
    g->piece_flops = g->cores * (strong ? 1e10 : 2.5e9) / split;
    return true;
}

// The first that computes. But on NVIDIA's queue for graphics, a core has half as much shared memory.
static bool find_compute_queue(const gpu *g, VkPhysicalDevice adapter, uint32_t vendor, uint32_t *family)
{
    VkQueueFamilyProperties families[MAX_QUEUE_FAMILIES];
    uint32_t count = COUNT(families);
    g->GetPhysicalDeviceQueueFamilyProperties(adapter, &count, families);
    for (*family = 0; *family < count && vendor == VENDOR_NVIDIA; ++*family)
        if ((families[*family].queueFlags & (VK_QUEUE_COMPUTE_BIT | VK_QUEUE_GRAPHICS_BIT)) == VK_QUEUE_COMPUTE_BIT)
            return true;
    for (*family = 0; *family < count; ++*family)
        if (families[*family].queueFlags & VK_QUEUE_COMPUTE_BIT)
            return true;
    return false;
}

static bool matches(const char *selector, unsigned index, const char *name)
{
    size_t length = strlen(selector);
    if (length && length < 3 && strspn(selector, "0123456789") == length) /* "4090" is part of a name. */
        return strtoul(selector, NULL, 10) == index;
    for (; *name; name++) {
        size_t same = 0;
        while (same < length && tolower((unsigned char)name[same]) == tolower((unsigned char)selector[same]))
            same++;
        if (same == length)
            return true;
    }
    return false;
}

static int merit(VkPhysicalDeviceType type)
{
    switch (type) {
    case VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: return 4;
    case VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: return 3;
    case VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: return 2;
    case VK_PHYSICAL_DEVICE_TYPE_CPU: return 0;
    default: return 1;
    }
}

bool pm_choose_adapter(gpu *g, const char *selector, pool *memory, pumice_error *error)
{
    VkPhysicalDevice adapters[MAX_ADAPTERS];
    uint32_t count = COUNT(adapters), family;
    if (g->EnumeratePhysicalDevices(g->instance, &count, adapters) < 0)
        count = 0;
    char choices[512] = "";
    for (unsigned i = 0, index = 0; i < count; i++) {
        VkPhysicalDeviceProperties properties;
        g->GetPhysicalDeviceProperties(adapters[i], &properties);
        if (properties.apiVersion < VK_API_VERSION_1_1 ||
            !find_compute_queue(g, adapters[i], properties.vendorID, &family))
            continue;
        pm_append(choices, sizeof choices, "%s%u: %s", index ? "; " : "", index, properties.deviceName);
        if (matches(selector, index++, properties.deviceName) &&
            (!g->adapter || merit(properties.deviceType) > merit(g->properties.deviceType))) {
            g->adapter = adapters[i];
            g->properties = properties;
            g->queue_family = family;
        }
    }
    if (!*choices)
        return FAIL(error, PUMICE_DEVICE_ERROR, "There is no device with Vulkan 1.1 or newer. Install its driver.");
    if (!g->adapter)
        return FAIL(error, PUMICE_DEVICE_ERROR, "No device matches '%s'. Give an index or part of a name from: %s.",
                    selector, choices);

    g->minor_version = MIN(VK_API_VERSION_MINOR(g->properties.apiVersion), 3);
    g->unified = g->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU ||
                 g->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;
    g->GetPhysicalDeviceMemoryProperties(g->adapter, &g->memory);
    TRY(pm_check(g, g->EnumerateDeviceExtensionProperties(g->adapter, NULL, &count, NULL), "list extensions", error));
    TRY(TAKE(g->extensions.at, memory, count, error));
    VkResult result = g->EnumerateDeviceExtensionProperties(g->adapter, NULL, &count, g->extensions.at);
    TRY(pm_check(g, result, "list extensions", error));
    g->extensions.count = count;
    find_features(g);
    TRY(size_pieces(g, error));
    return !(g->features & BIT(FEATURE_MATRIX)) || list_matrix_shapes(g, memory, error);
}
