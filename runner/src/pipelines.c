/* Compute pipelines, and the file that keeps the driver's work on them. A bad or unwritable one only costs time. */
#include <stdio.h>

#include "gpu.h"

const VkDescriptorType pm_descriptor_types[3] = {
    [STORAGE_BUFFER] = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    [SAMPLED_IMAGE] = VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE,
    [STORAGE_IMAGE] = VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
};

static bool create_layouts(gpu *g, const kernel *code, pipeline *out, pumice_error *error)
{
    VkDescriptorSetLayoutBinding bindings[MAX_BINDINGS];
    for (uint32_t i = 0; i < code->bindings; i++)
        bindings[i] = (VkDescriptorSetLayoutBinding){i, pm_descriptor_types[code->kinds[i]], 1,
                                                     VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    VkDescriptorSetLayoutCreateInfo set = {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                                           .bindingCount = code->bindings,
                                           .pBindings = bindings};
    CREATE(g, out->set_layout, g->CreateDescriptorSetLayout(g->device, &set, NULL, &out->set_layout),
           "lay out a kernel", error);
    VkPipelineLayoutCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
        .setLayoutCount = 1,
        .pSetLayouts = &out->set_layout,
        .pushConstantRangeCount = code->constants > 0,
        .pPushConstantRanges = &(VkPushConstantRange){VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * code->constants},
    };
    CREATE(g, out->layout, g->CreatePipelineLayout(g->device, &info, NULL, &out->layout), "lay out a kernel", error);
    return true;
}

static bool create_pipeline(gpu *g, const kernel *code, VkPipelineCache cache, pool *scratch, pipeline *out,
                            pumice_error *error)
{
    uint32_t *words; /* A file's bytes need not be aligned. */
    TRY(create_layouts(g, code, out, error) && TAKE(words, scratch, code->spirv->size / 4, error));
    memcpy(words, code->spirv->data, code->spirv->size);
    VkShaderModuleCreateInfo source = {
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = code->spirv->size, .pCode = words};
    VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT,
        .stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
        .stage.stage = VK_SHADER_STAGE_COMPUTE_BIT,
        .stage.pName = "main",
        .layout = out->layout,
    };
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo width = {
        VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, NULL, code->subgroup_size};
    if (code->subgroup_size && g->features & BIT(FEATURE_SUBGROUP_PINNING)) {
        info.stage.pNext = &width;
        if (code->invocations % code->subgroup_size == 0)
            info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    TRY(pm_check(g, g->CreateShaderModule(g->device, &source, NULL, &info.stage.module), "read a kernel", error));
    VkResult result = g->CreateComputePipelines(g->device, cache, 1, &info, NULL, &out->handle);
    g->DestroyShaderModule(g->device, info.stage.module, NULL);
    CREATE(g, out->handle, result, "build a kernel", error);
    return true;
}

void pm_destroy_pipeline(gpu *g, pipeline *old)
{
    g->DestroyPipeline(g->device, old->handle, NULL);
    g->DestroyPipelineLayout(g->device, old->layout, NULL);
    g->DestroyDescriptorSetLayout(g->device, old->set_layout, NULL);
}

/* The file is this checksum and the driver's data. Drivers trust that data, even when it is another driver's. */
static uint32_t cache_checksum(const gpu *g, const uint8_t *data, size_t size)
{
    const VkPhysicalDeviceProperties *p = &g->properties;
    uint32_t seed = pm_crc32(p->vendorID << 16 ^ p->deviceID ^ p->driverVersion, p->pipelineCacheUUID, VK_UUID_SIZE);
    return pm_crc32(seed, data, size);
}

static size_t read_cache(const gpu *g, const char *path, pool *scratch, const void **out)
{
    FILE *file = path ? pm_open_file(path, "rb") : NULL;
    if (!file)
        return 0;
    long size = fseek(file, 0, SEEK_END) ? 0 : ftell(file) - 4;
    pumice_error ignored = {0};
    uint32_t checksum;
    uint8_t *data;
    bool sound = size > 0 && size < 1 << 30 && !fseek(file, 0, SEEK_SET) && fread(&checksum, 4, 1, file) &&
                 TAKE(data, scratch, (size_t)size, &ignored) && fread(data, (size_t)size, 1, file) &&
                 checksum == cache_checksum(g, data, (size_t)size);
    fclose(file);
    *out = sound ? data : NULL;
    return sound ? (size_t)size : 0;
}

static bool write_blob(FILE *file, void *contents)
{
    return fwrite(((blob *)contents)->data, ((blob *)contents)->size, 1, file);
}

static void write_cache(const gpu *g, VkPipelineCache cache, const char *path, size_t old_size, pool *scratch)
{
    pumice_error ignored = {0};
    size_t size;
    uint8_t *data;
    if (g->GetPipelineCacheData(g->device, cache, &size, NULL) != VK_SUCCESS || size == old_size ||
        !TAKE(data, scratch, 16 + size, &ignored) ||
        g->GetPipelineCacheData(g->device, cache, &size, data + 16) != VK_SUCCESS)
        return;
    uint32_t checksum = cache_checksum(g, data + 16, size);
    memcpy(data + 12, &checksum, 4); /* So the driver's data is aligned. */
    pm_replace_file(path, write_blob, &(blob){"", data + 12, 4 + size});
}

bool pm_create_pipelines(gpu *g, const plan *chosen, const char *cache_path, pipeline *out, pumice_error *error)
{
    pool scratch = {0};
    VkPipelineCacheCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO};
    info.initialDataSize = read_cache(g, cache_path, &scratch, &info.pInitialData);
    VkPipelineCache cache;
    if (g->CreatePipelineCache(g->device, &info, NULL, &cache) != VK_SUCCESS)
        cache = VK_NULL_HANDLE;
    bool built = true;
    for (size_t i = 0; built && i < chosen->kernels.count; i++)
        built = create_pipeline(g, &chosen->kernels.at[i], cache, &scratch, &out[i], error);
    if (built && cache && cache_path)
        write_cache(g, cache, cache_path, info.initialDataSize, &scratch);
    g->DestroyPipelineCache(g->device, cache, NULL);
    pm_release(&scratch);
    return built;
}
