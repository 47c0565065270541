// A tensor's words in an image. TEXEL is the bytes in a texel: 16 (rgba32ui), 8 (rgba16ui) or 4 (r32ui).
// A unit is a run of 4, 8 or 16 bytes, numbered as in a buffer. A store is never narrower than a texel.
module images;

static const uint WIDTH = 4096; // plan.model.IMAGE_WIDTH

int2 place(uint texel) { return int2(texel % WIDTH, texel / WIDTH); }

uint4 fetch(Texture2D<uint4> image, uint texel) { return image.Load(int3(place(texel), 0)); }

public namespace images
{
[ForceInline] public uint2 load8<let TEXEL : int>(Texture2D<uint4> image, uint unit)
{
    if (TEXEL == 4)
        return uint2(fetch(image, 2 * unit).x, fetch(image, 2 * unit + 1).x);
    let channels = fetch(image, unit / (TEXEL / 8));
    if (TEXEL == 8)
        return channels.xz | channels.yw << 16;
    return select(bool2(unit % 2 == 0), channels.xy, channels.zw);
}

[ForceInline] public uint load4<let TEXEL : int>(Texture2D<uint4> image, uint unit)
{
    if (TEXEL == 4)
        return fetch(image, unit).x;
    let pair = load8<TEXEL>(image, unit / 2);
    return select(unit % 2 == 0, pair.x, pair.y);
}

[ForceInline] public uint4 load16<let TEXEL : int>(Texture2D<uint4> image, uint unit)
{
    if (TEXEL == 16)
        return fetch(image, unit);
    return uint4(load8<TEXEL>(image, 2 * unit), load8<TEXEL>(image, 2 * unit + 1));
}

public int2 texel_at(uint texel) { return place(texel); }

public uint4 quarters(uint2 words) { return uint4(words.x & 65535u, words.x >> 16, words.y & 65535u, words.y >> 16); }
}
